"""The dry runs, against what the real back ends allocate."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from luce_server.launch import Launch
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.engine.speculation.pace import Pace
from pflash.errors import SettingsError
from pflash.runtime.devices import open_device
from pflash.runtime.memory import peaks_by_use
from support.constructed import with_prediction_block
from support.pictures import image_part, noise, user_says
from support.scripted import scripted_server
from support.talks import document


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.param if request.param == "cpu" else request.getfixturevalue("gpu") and _native.GPU_BACKEND


def plan_of(path, flags):
    settings = resolve_settings({name: str(value) for name, value in flags.items()}, drafter=str(path))
    return Launch.of(str(path), settings).plan()


@pytest.mark.parametrize(
    "flags",
    [
        {"parallel": 20},
        {"speculator": "draft", "key_type": "q8_0", "value_type": "q4_0", "gpu_kernels": "portable"},
        {"fp8_weights": 1, "fp8_prefill": "on", "speculator": "off"},
        {"speculator": "mtp", "profile": "builtin", "skip_park": 1},
    ],
    ids=["many streams", "a draft model and quantised KV", "FP8", "a prediction block and the legacy scorer"],
)
def test_a_counting_back_end_counts_what_a_real_one_allocates(synthetic, kind, flags, monkeypatch, tmp_path):
    path = synthetic("tiny-qwen35", "f16" if "fp8_weights" in flags else "q8_0")
    if flags.get("speculator") == "mtp":
        path = with_prediction_block(path, tmp_path / "predicting.gguf", np.eye(256, 512))
    small = {"device": kind, "memory_limit": 8, "max_context": 300, "max_raw_tokens": 200, "chunk": 24, "cache_mib": 1}
    monkeypatch.setattr("luce_server.launch.host_bytes", lambda: 1 << 30)  # what is free there keeps changing
    counted = plan_of(path, small | flags)

    def real_backend(_, portable):
        backend = open_device(kind, 1, "portable" if portable else "fastest").backend
        return backend if backend.multiplies_fp8 or "fp8_prefill" not in flags else pytest.skip("it has no FP8")

    monkeypatch.setattr(_native, "open_counting", real_backend)
    assert plan_of(path, small | flags) == counted
    assert all(counted.peaks["target"][use] for use in ("weights", "kv", "state", "workspace"))


def peaks_of(server, role):
    planned, real = server.service.plan.peaks[role], peaks_by_use(server.service.devices[role].backend)
    assert all(real[use] <= planned[use] for use in planned), (planned, real)
    return planned, real


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-gemma4"])
def test_images_that_arrive_together_take_no_more_than_was_planned(seeing, kind, preset):
    model, projector = seeing(preset)
    flags = {"device": kind, "projector": projector, "image_most_tokens": 100, "chunk": 64, "max_context": 2048}
    with scripted_server(model, **flags) as server, ThreadPoolExecutor(3) as clients:
        asked = [[user_says(*(image_part(noise([n, side], side, side)) for side in (64, 400, 64)))] for n in range(3)]
        list(clients.map(lambda messages: server.ask(messages, max_tokens=1), asked))
        planned, real = peaks_of(server, "target")
        assert real["weights"] == planned["weights"] and server.service.target.engine.sight.encoded == 9


def test_a_projector_that_nobody_asked_for_never_keeps_a_model_from_starting(seeing, monkeypatch, caplog):
    model, projector = seeing("tiny-qwen35")
    monkeypatch.setattr("luce_server.launch.locate_projector", lambda *_: projector)

    def lines(mebibytes, **flags):
        given = {"memory_limit": f"{mebibytes}M", "max_context": "512", "parallel": "1", "chunk": "16"} | flags
        return Launch.of(str(model), resolve_settings(given)).plan().devices["cpu"].lines

    roomy, blind = lines(4096), lines(4096, projector="off", cache_mib="1")
    tight = (sum(blind.values()) >> 20) + 1
    assert roomy["images"] and "images" not in blind and "images" not in lines(tight)
    assert "the model fits only without its projector" in caplog.text
    with pytest.raises(SettingsError, match="--mmproj off"):
        lines(tight, projector=str(projector))
    projector = seeing("tiny-llama")[1]
    assert "images" not in lines(4096) and "is not the projector of" in caplog.text


def decode_together(engine, requests):
    decode, barrier = engine.decode, threading.Barrier(requests, timeout=60)

    def held(*arguments):
        barrier.wait()
        yield from decode(*arguments)
        barrier.wait()

    engine.decode = held


def test_a_full_server_with_36_streams_guesses_and_a_drafter_takes_what_was_planned(synthetic, kind, monkeypatch):
    """Its limit is the plan's peak. The model is so small that one slab holds 40 states, or 64 pages."""
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most if evidence else 0)
    path = synthetic("tiny-qwen35")
    flags = {"device": kind, "parallel": 36, "chunk": 32, "max_context": 16640, "cache_slots": 300, "skip_park": 1}
    flags |= {"threshold": 1000, "max_raw_tokens": 3072}
    (device,) = plan_of(path, flags | {"memory_limit": 8, "cache_mib": 1}).devices.values()
    with scripted_server(path, True, memory_limit=f"{(device.peak >> 20) + 1}M", cache_mib=0, **flags) as server:

        def repeat(text, tokens):
            return server.ask(text, max_tokens=tokens, logit_bias={"97": 100}, temperature=0).usage

        assert repeat("Hello.", 40).timings["draft_tokens"]
        for name in ("first_", "second_"):
            usage = repeat(document(112, name) + "\nWhich?", 1)
            assert 0.9 * 3072 < usage.prompt_tokens <= 3072 and usage.timings["effective_prompt_tokens"] < 2000
        for number in range(256):  # each leaves a page in the prefix cache
            repeat(str(number), 1)
        decode_together(server.service.target.engine, 36)
        with ThreadPoolExecutor(36) as pool:
            list(pool.map(repeat, [f"Question {number}." for number in range(36)], [8] * 36))
        (planned, real), (drafter_planned, drafter_real) = peaks_of(server, "target"), peaks_of(server, "drafter")
    assert all(real[use] == planned[use] for use in ("weights", "kv", "state"))
    unused = 37 * 5 * 2**16 * (kind == "cpu")  # there, each request could be in the middle of a short pass
    assert sum(real.values()) == pytest.approx(sum(planned.values()) - unused, rel=0.03)
    assert all(drafter_real[use] == drafter_planned[use] for use in ("weights", "state"))
    assert drafter_real["workspace"] == pytest.approx(drafter_planned["workspace"], rel=0.1)


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama", "tiny-gemma4-moe"])
def test_a_server_for_one_request_takes_what_was_planned(synthetic, kind, preset):
    flags = {"device": kind, "max_context": 2048, "parallel": 1, "cache_mib": 1, "speculator": "off", "chunk": 512}
    with scripted_server(synthetic(preset), **flags) as server:
        server.ask(document(70))
        planned, real = peaks_of(server, "target")
    assert sum(real.values()) == pytest.approx(sum(planned.values()), rel=0.03)
