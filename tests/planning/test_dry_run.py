"""The dry runs, against what the real back ends allocate."""

import pytest

from luce_server.launch import Launch
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.runtime.devices import open_device
from pflash.runtime.memory import peaks_by_use
from support.scripted import scripted_server
from support.talks import document


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.param if request.param == "cpu" else request.getfixturevalue("gpu") and _native.GPU_BACKEND


@pytest.mark.parametrize(
    "flags",
    [
        {"parallel": 20},
        {"speculator": "draft", "key_type": "q8_0", "value_type": "q4_0", "gpu_kernels": "portable"},
        {"fp8_weights": 1, "fp8_prefill": "on", "speculator": "off"},
    ],
    ids=["many streams", "a draft model and quantised KV", "FP8"],
)
def test_a_counting_back_end_counts_what_a_real_one_allocates(synthetic, kind, flags, monkeypatch):
    path = str(synthetic("tiny-qwen35", "f16" if "fp8_weights" in flags else "q8_0"))
    given = {"device": kind, "memory_limit": 8, "max_context": 300, "max_raw_tokens": 200, "chunk": 24, "cache_mib": 1}
    launch = Launch.of(path, resolve_settings({name: str(v) for name, v in (given | flags).items()}, drafter=path))
    counted = launch.plan()

    def real_backend(_, portable):
        backend = open_device(kind, 1, "portable" if portable else "fastest").backend
        return backend if backend.multiplies_fp8 or "fp8_prefill" not in flags else pytest.skip("it has no FP8")

    monkeypatch.setattr(_native, "open_counting", real_backend)
    assert launch.plan() == counted
    assert all(counted.peaks["target"][use] for use in ("weights", "kv", "state", "workspace"))


def peaks_of(server, role):
    return server.service.plan.peaks[role], peaks_by_use(server.service.devices[role].backend)


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])
def test_a_server_that_fills_a_small_device_stays_within_its_plan_and_reaches_it(synthetic, kind, preset):
    flags = {"device": kind, "max_context": 2048, "parallel": 1, "cache_mib": 1, "speculator": "off", "chunk": 512}
    with scripted_server(synthetic(preset), **flags) as server:
        for number in range(3):
            server.ask(document(70, f"text{number}_"))
        planned, real = peaks_of(server, "target")
    assert all(real[use] <= planned[use] for use in planned)
    assert sum(real.values()) == pytest.approx(sum(planned.values()), rel=0.03)
