"""How much memory a device has for us, and how much a back end has taken."""

import ctypes
import gc
import os
import platform
from pathlib import Path

from pflash import _native
from pflash.config.allocator import is_chosen

_MEMINFO = Path("/proc/meminfo")
_KEPT_FOR_THE_HOST = 2 << 30  # for the server's own process and the snapshots that it spills
_MALLOC_PARAMETERS = {"trim_threshold": -1, "top_pad": -2, "mmap_threshold": -3, "arena_max": -8}  # for mallopt


def tune_memory() -> None:
    """For a process that only serves, once its models are loaded."""
    gc.freeze()  # or each full collection walks the vocabularies, while every request waits
    gc.set_threshold(50_000)  # a long prompt makes that many objects, and collecting took a tenth of its compression
    # Without these, each of compression's arrays faults its pages in anew.
    _tune_malloc(trim_threshold=64 << 20, top_pad=16 << 20, mmap_threshold=32 << 20)


def limit_arenas() -> None:
    """Before any threads start. glibc would have eight arenas for each core, and each keeps what was freed in it."""
    _tune_malloc(arena_max=8)


def _tune_malloc(**values: int) -> None:
    """They work together, so all are left alone if the user has chosen one."""
    if platform.libc_ver()[0] == "glibc" and not any(map(is_chosen, values)):
        for name, value in values.items():
            ctypes.CDLL(None).mallopt(_MALLOC_PARAMETERS[name], value)


def available_bytes(backend: _native.Backend) -> int:
    """With unified memory, a GPU's driver may count the page cache as used, although the system gives it up on demand.
    An integrated GPU whose pool is not about as large as the host's has its own memory, and its driver is right."""
    card = backend.card_memory
    if card and not card.is_integrated:
        return card.free
    total, available = _host_memory()
    if not card:
        return available
    if not 0.9 * total <= card.total <= 1.01 * total:
        return card.free
    withheld = max(0, total - card.total)  # from the GPU, by the driver
    return max(0, min(available - _KEPT_FOR_THE_HOST, max(card.free, available - withheld)))


def host_bytes() -> int:
    """For weights that do not fit a card."""
    return max(0, _host_memory()[1] - _KEPT_FOR_THE_HOST)


def peaks_by_use(backend: _native.Backend) -> dict[str, int]:
    return {name.lower(): backend.peak_bytes_for(use) for name, use in _native.Use.__members__.items()}


def _host_memory() -> tuple[int, int]:
    """All of it, and what is available."""
    try:
        fields = dict(line.split()[:2] for line in _MEMINFO.read_text().splitlines())
        return int(fields["MemTotal:"]) << 10, int(fields["MemAvailable:"]) << 10
    except (OSError, KeyError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total // 2
