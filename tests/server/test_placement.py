"""Parking, residency and a drafter without room. The CPU stands in for a card, and runs the same steps."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from luce_server import launch
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.engine import self_test
from pflash.errors import ModelError
from pflash.planning import planner
from pflash.runtime.devices import Device, open_device
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.prompts import conversation
from support.scripted import scripted_server
from support.servers import run_module
from support.talks import document

FIRST = conversation("user", document(110) + "\nWhat does line 7 say?")
SECOND = [*FIRST, *conversation("assistant", "Little.", "user", "And line 90?")]


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    monkeypatch.setattr(Device, "chunk_tokens", 512)
    if request.param == "gpu":
        request.getfixturevalue("gpu")
        return {"device": _native.GPU_BACKEND}
    monkeypatch.setattr(launch, "open_device", lambda *_, **__: replace(open_device("cpu"), is_gpu=True))
    monkeypatch.setattr(launch, "proven_products", lambda *_: "f16")
    monkeypatch.setitem(planner._RUNTIME_BYTES, "cuda", 0)
    return {"device": "cuda"}


@pytest.fixture
def serve(synthetic, card, monkeypatch):
    """Its plan is that of the profile which parks whenever it may."""
    monkeypatch.setattr(launch, "make_plan", lambda it, given: planner.make_plan(it, replace(given, profile="builtin")))
    path = synthetic("tiny-qwen35")
    flags = {
        "enabled": "on",
        "drafter": path,
        "profile": "release",
        "threshold": 1000,
        "chunk": 512,
        "max_context": 16384,
    }
    return lambda **more: scripted_server(path, **flags | card | more)


def talk(server):
    replies = [server.ask(messages) for messages in (FIRST, SECOND)]
    return [reply.choices[0].message.content for reply in replies], [reply.usage.timings for reply in replies]


@pytest.mark.setting("skip_park", "residency", "lazy_draft")
def test_every_placement_gives_the_same_text(serve):
    texts, seen = [], {}
    for name, flags in {
        "resident": {"skip_park": 1},
        "parked": {},
        "persistent": {"residency": "persistent"},
        "scoped": {"skip_park": 1, "lazy_draft": 1},
    }.items():
        with serve(**flags) as server:
            text, (first, second) = talk(server)
        texts.append(text)
        assert second["cached_prefix_tokens"] > 0.9 * first["effective_prompt_tokens"]
        pages = server.service._scorer._scorer.heads[0].drafter.pages_in_use
        seen[name] = "park_ms" in first["pflash"], second["pflash"]["scorer_resume"] > 0, pages > 0
    assert all(text == texts[0] for text in texts)
    # Whether it parks, whether the drafter resumes, and whether its sessions are on the card.
    assert seen == {
        "resident": (False, True, True),
        "parked": (True, True, False),
        "persistent": (True, True, True),
        "scoped": (False, False, False),
    }


@pytest.mark.parametrize("flags", [{}, {"skip_park": 1}], ids=["parked", "resident"])
def test_a_drafter_out_of_memory_serves_the_raw_prompt_and_the_next_request_works(serve, flags):
    with serve(**flags) as server:
        before = server.ask("Hello. " * 40)
        backend = server.service.devices["drafter"].backend
        backend.set_limit(backend.used_bytes + 2**20)
        raw = server.ask(FIRST).usage
        again = server.ask("Hello. " * 40)
        backend.set_limit(server.service.plan.limits["drafter"])
        shortened = server.ask("Another. " + FIRST[0]["content"]).usage
    assert raw.timings["pflash"]["pflash_fallback"] == {"reason": "compress_failed"}
    assert raw.timings["effective_prompt_tokens"] == raw.prompt_tokens
    assert again.usage.timings["prefilled_tokens"] == 0 and again.choices[0].message == before.choices[0].message
    assert shortened.timings["effective_prompt_tokens"] < shortened.prompt_tokens / 2


@pytest.mark.timeout(120)
@pytest.mark.parametrize("flags", [{}, {"skip_park": 1}], ids=["parked", "resident"])
def test_requests_that_are_compressed_at_once_get_the_replies_that_they_get_alone(serve, flags):
    questions = [document(70, f"text{number}_") + "\nWhich?" for number in range(3)] + ["Hello."]
    with serve(cache_slots=0, **flags) as server, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(server.ask, questions))
        server.service.forget()
        alone = [server.ask(question) for question in questions]
    assert [reply.choices[0].message for reply in together] == [reply.choices[0].message for reply in alone]
    assert all("pflash" in reply.usage.timings for reply in together[:3])


@pytest.mark.gpu
def test_a_target_that_could_not_come_back_does_so_for_the_next_request(synthetic, gpu):
    path = synthetic("tiny-qwen35")
    with scripted_server(path, True, profile="builtin", threshold=1000, device=_native.GPU_BACKEND) as server:
        wanted, backend = server.ask("Hello.").choices[0].message, server.service.device.backend
        backend.set_limit(0)
        status, body = server.send("/v1/chat/completions", {"messages": FIRST, "max_tokens": 4})
        backend.set_limit(server.service.plan.limits["target"])
        assert status == 500 and "out of memory" in body["error"]["message"]
        assert server.ask("Hello.").choices[0].message == wanted


@pytest.mark.setting("gpu_kernels")
def test_the_first_launch_on_a_card_tests_it(synthetic, monkeypatch, tmp_path):
    opened, verdicts = [], [(3, ["decode, type 2"]), (4, []), (4, []), (5, [])]
    with_fp8 = []
    monkeypatch.setattr(_native, "GPU_BACKEND", "cuda")
    monkeypatch.setattr(self_test, "_chooses_integers", lambda *_: False)  # the trial has a card's size
    monkeypatch.setattr(
        _native, "open_gpu", lambda index, kernels: opened.append(kernels == "portable") or open_device("cpu").backend
    )
    monkeypatch.setattr(
        _native, "self_test", lambda backend, is_short, fp8, *_: with_fp8.append(fp8) or verdicts.pop(0)
    )

    def start(**flags):
        with scripted_server(synthetic("tiny-llama"), device="cuda", cache_dir=tmp_path, chunk=16, **flags):
            return len(verdicts), opened[-1]

    with pytest.raises(ModelError, match=r"wrong results in 1 of 4 comparisons.*decode, type 2"):
        start()
    assert [start(), start(), start(gpu_kernels="portable")] == [(2, False), (2, False), (1, True)]
    assert start(fp8_prefill="on") == (0, False) and with_fp8 == [False, False, False, True]


@pytest.mark.setting("int8_prefill")
@pytest.mark.parametrize(
    ("wish", "seconds", "products"),
    [
        ("auto", [0.5] * 5, "int8"),
        ("auto", [0.9], "f16"),
        ("auto", [0.5, 0.5, 2], "f16"),
        ("on", [], "int8"),
        ("off", [], "f16"),
    ],
)
def test_a_trial_chooses_the_products_once(monkeypatch, tmp_path, wish, seconds, products):
    class Card:
        description, prefers = "a card", False

        def prefer_integers(self, prefers):
            self.prefers = prefers

        def time_long_product(self):
            return next(rounds) if self.prefers else 1

    rounds = iter(seconds)
    tested, settings = [], resolve_settings({"int8_prefill": wish, "cache_dir": str(tmp_path)})
    monkeypatch.setattr(_native, "self_test", lambda *arguments: tested.append(arguments[-1]) or (1, []))
    assert self_test.proven_products("a card", settings, False) is None
    assert self_test.prove(Device(Card(), True), settings, False) == products
    assert self_test.proven_products("a card", settings, False) == products
    assert tested == [False, True][: 1 + (products == "int8")]


def test_a_card_that_gets_integers_wrong_keeps_f16_unless_they_were_asked_for(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(_native, "self_test", lambda *arguments: (1, ["integers, type 2"] * arguments[-1]))
    monkeypatch.setattr(self_test, "_chooses_integers", lambda *_: True)
    device = open_device("cpu", 1)
    assert self_test.prove(device, resolve_settings({"cache_dir": str(tmp_path)}), False) == "f16"
    assert "stay with F16" in caplog.text
    with pytest.raises(ModelError, match="integers, type 2"):
        self_test.prove(device, resolve_settings({"int8_prefill": "on", "cache_dir": str(tmp_path)}), False)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["common", "portable"])
def test_integer_products_change_a_long_prefill_a_little(synthetic, gpu, kernels):
    device, tokens = open_device(_native.GPU_BACKEND, kernels=kernels), random_tokens(600)
    decoder = load(synthetic("tiny-qwen35", "q4_k"), device)
    in_halves = all_logits(decoder, tokens)
    device.backend.prefer_integers(True)
    assert 1e-3 < worst_row_error(all_logits(decoder, tokens), in_halves) < 0.1


def test_the_short_self_test_passes(fastest):
    """`kernel_twins` runs the full one for every set of kernels."""
    if "reference" not in fastest.backend.description:
        assert self_test.self_test(fastest, is_short=True) > 100


def test_the_devices_are_listed_without_a_model():
    assert run_module("luce_server", "--list-devices").stdout.startswith("cpu     cpu (")
