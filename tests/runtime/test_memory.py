"""The server tunes glibc's allocator, unless the user has."""

import ctypes
import platform
from types import SimpleNamespace

import pytest

from pflash.runtime.memory import limit_arenas

M_ARENA_MAX = -8


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("variable", "value", "calls"),
    [
        ("MALLOC_ARENA_MAX", "2", []),
        ("GLIBC_TUNABLES", "glibc.malloc.check=0:glibc.malloc.arena_max=2", []),
        ("MALLOC_TOP_PAD_", "1", [(M_ARENA_MAX, 8)]),
    ],
)
def test_the_users_own_choice_for_malloc_stays(monkeypatch, variable, value, calls):
    made = []
    for name in ("MALLOC_ARENA_MAX", "GLIBC_TUNABLES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda *call: made.append(call)))
    limit_arenas()
    assert made == calls
