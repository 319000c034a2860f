"""What a launch may plan with, on cards with memory of their own and on unified memory."""

from types import SimpleNamespace

import pytest

from luce_server.launch import Launch
from pflash.config.resolve import resolve_settings
from pflash.planning.planner import OPENED_BYTES
from pflash.runtime import memory
from pflash.runtime.devices import Device, open_device

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    def with_gibibytes(total, free, available):
        sizes = {"MemTotal": total, "MemFree": free, "MemAvailable": available, "SwapFree": 16}
        lines = [f"{name + ':':<16}{size << 20:>9} kB\n" for name, size in sizes.items()]
        (tmp_path / "meminfo").write_text("".join(lines) + "HugePages_Total:       0\n")
        monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")

    return with_gibibytes


def card(total, free, is_integrated=True):
    return SimpleNamespace(card_memory=SimpleNamespace(total=total * GIB, free=free * GIB, is_integrated=is_integrated))


@pytest.mark.parametrize(
    ("host_sizes", "backend", "gibibytes"),
    [
        pytest.param((120, 3, 110), card(120, 3), 108, id="the page cache is full"),
        pytest.param((120, 3, 40), card(120, 3), 38, id="other programs hold most of it"),
        pytest.param((120, 1, 1), card(120, 1), 0, id="nothing is left"),
        pytest.param((125, 3, 89), card(120, 120), 87, id="the driver does not see what the host uses"),
        pytest.param((125, 3, 123), card(115, 3), 113, id="the driver withholds a part"),
        pytest.param((31, 3, 27), card(96, 95), 95, id="firmware set much aside"),
        pytest.param((62, 3, 20), card(64, 63), 63, id="firmware set half aside"),
        pytest.param((110, 3, 100), card(16, 15), 15, id="firmware set little aside"),
        pytest.param((24, 3, 20), card(24, 9, is_integrated=False), 9, id="a card as large as its host"),
    ],
)
def test_what_a_gpu_has(host, host_sizes, backend, gibibytes):
    host(*host_sizes)
    assert memory.available_bytes(backend) == gibibytes * GIB


def test_the_cpu_has_what_the_system_calls_available(host):
    host(64, 3, 50)
    assert memory.available_bytes(open_device("cpu").backend) == 50 * GIB


def test_a_launch_on_unified_memory_plans_with_the_page_cache(host, synthetic):
    host(120, 0, 110)
    launch = Launch.of(str(synthetic("tiny-llama")), resolve_settings({"device": "cuda"}))
    plan = launch.plan({"target": Device(card(120, 0), is_gpu=True)})
    assert plan.devices["cuda:0"].capacity == 108 * GIB + OPENED_BYTES and plan.context == 32768
