"""What decode steps take on where rows are cheap: whole prompts, and the next step before the last is taken."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.engine import batcher
from pflash.engine.reservations import Reservations
from pflash.engine.sampling import Sampling
from pflash.engine.speculation.pace import Pace
from pflash.engine.stream import Stream
from pflash.models.model_file import ModelFile
from pflash.planning.stepping import Kernels
from pflash.runtime.cancellation import Cancellation
from support.decoding import engine_of, guide, random_tokens, worst_row_error

SAMPLED = Sampling(1.5, seed=1, presence_penalty=1)


@pytest.fixture
def stepping_engine(synthetic, fastest, monkeypatch):
    """With the choices of an NVIDIA card, on any device."""

    def make(preset="tiny-qwen35", **flags):
        with monkeypatch.context() as patch:
            patch.setattr(Kernels, "of", lambda *_: Kernels(is_gpu=True, has_cheap_rows=True))
            return engine_of(synthetic(preset, "q4_k"), fastest, chunk=2048, **flags)

    return make


def prefill(engine, prompt, reply_tokens=1):
    return engine.prefill(prompt.astype(np.int32), [len(prompt) - 3], reply_tokens, Cancellation())


@pytest.mark.parametrize(
    ("preset", "kind", "device", "flags", "is_cheap"),
    [
        ("tiny-qwen35", "q4_k", "cuda:0", {}, True),
        ("tiny-qwen35", "q4_k", "cuda:0", {"gpu_kernels": "portable"}, False),
        ("tiny-qwen35", "q4_k", "hip:0", {}, False),
        ("tiny-qwen35", "f16", "cuda:0", {}, False),
        ("tiny-qwen35moe", "q8_0", "cuda:0", {}, False),
    ],
)
def test_rows_are_cheap_only_in_the_quantised_product(synthetic, preset, kind, device, flags, is_cheap):
    assert Kernels.of(ModelFile(synthetic(preset, kind)), device, resolve_settings(flags)).has_cheap_rows == is_cheap


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])
def test_a_short_prompt_takes_one_pass_and_leaves_its_snapshot(stepping_engine, synthetic, fastest, passes, preset):
    engine, uncached, first = stepping_engine(preset), stepping_engine(preset, cache_slots=0), random_tokens(60)
    second = np.append(first[:-3], random_tokens(30, seed=1))
    passes.clear()
    prefill(engine, first)
    later, wanted = prefill(engine, second), prefill(uncached, second)
    assert passes == [("DECODE", 1)] * 3 and (later.cached_tokens, wanted.cached_tokens) == (57, 0)
    assert_array_equal(later.logits, wanted.logits)
    plain = engine_of(synthetic(preset, "q4_k"), fastest, chunk=64)
    assert worst_row_error(later.logits, prefill(plain, second).logits) < 5e-2


def test_prompts_share_a_step_with_each_other_and_with_a_guessing_reply(stepping_engine, passes, monkeypatch):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: min(3, most))
    prompts = [random_tokens(length, seed=length) for length in (9, 20, 40, 50)]
    engine = stepping_engine(speculator="lookup")
    wanted = [prefill(engine, prompt).logits for prompt in prompts[1:]]
    reply = list(engine.decode(prefill(engine, prompts[0], 12), SAMPLED, 12, Cancellation()))
    engine.forget()

    with ThreadPoolExecutor(3) as pool:
        others = []

        def send_the_others(token):
            if threading.current_thread().name.startswith("decode") and not others:
                others.extend(pool.submit(prefill, engine, prompt) for prompt in prompts[1:])
                while len(engine._scheduler._waiting) < 3:
                    pass
            return True

        monkeypatch.setattr("pflash.engine.scheduler._GATHERING_SECONDS", 60)
        prefilled = prefill(engine, prompts[0], 12)
        passes.clear()
        assert list(engine.decode(prefilled, SAMPLED, 12, Cancellation(), guide(accept=send_the_others))) == reply
    assert ("DECODE", 4) in passes
    assert_array_equal([other.result().logits for other in others], wanted)


@pytest.mark.parametrize("stops_at", [5, None])
def test_a_step_starts_before_the_last_token_is_taken(stepping_engine, passes, stops_at):
    def reply(runs_ahead):
        engine, started = stepping_engine(), []
        engine._batcher._stepping = replace(engine._batcher._stepping, runs_ahead=runs_ahead)
        prefilled = prefill(engine, random_tokens(9), 8)
        passes.clear()
        grammar = guide(
            allowed=lambda size: np.arange(size) % 3 == len(started) % 3,
            accept=lambda token: started.append(len(passes)) or len(started) != stops_at,
        )
        return list(engine.decode(prefilled, SAMPLED, 8, Cancellation(), grammar)), started

    (tokens, started), (wanted, in_turn) = reply(True), reply(False)
    assert tokens == wanted and [token % 3 for token in tokens] == [0, 1, 2, 0, 1, 2, 0, 1][:stops_at]
    assert (started, in_turn) == ([0, 2, 3, 4, 5, 6, 7, 7][:stops_at], list(range(8))[:stops_at])


def test_a_gpu_gets_its_next_step_before_the_readers_are_woken(stepping_engine, monkeypatch):
    engine, events, publish, finish = stepping_engine(), [], Stream.publish, _native.Pass.finish_on_device
    engine._batcher._stepping = replace(engine._batcher._stepping, runs_ahead=True)
    prefilled = prefill(engine, random_tokens(9), 5)
    monkeypatch.setattr(Stream, "publish", lambda it: events.extend("w" * len(it._picked)) or publish(it))
    monkeypatch.setattr(_native.Pass, "finish_on_device", lambda it: events.append("S") or finish(it))
    assert len(list(engine.decode(prefilled, SAMPLED, 5, Cancellation()))) == 5
    assert "".join(events) == "SSSwSwwww"


def test_right_guesses_are_drawn_at_once_unless_they_turn_out_to_have_a_mask(stepping_engine, monkeypatch):
    def reply(engine, raw=None):
        prefilled, seen = replace(prefill(engine, random_tokens(9), 16), raw_prompt=raw), []
        grammar = guide(lambda size: np.arange(size) < 9 if len(seen) == 9 else None, lambda it: not seen.append(it))
        return list(engine.decode(prefilled, Sampling(seed=1), 16, Cancellation(), grammar)), prefilled.tally.accepted

    wanted, _ = reply(stepping_engine())
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most if evidence else 0)
    engine, draws, draw = stepping_engine(speculator="lookup"), [], batcher._draw
    monkeypatch.setattr(batcher, "_draw", lambda logits, orders: draws.append(len(orders)) or draw(logits, orders))
    assert reply(engine, np.array(wanted, np.int32)) == (wanted, 11) and wanted[9] < 9
    assert list(filter(None, draws)) == [1, 12, 1]


def test_replies_that_outgrow_the_pool_take_turns_on_the_host(stepping_engine, monkeypatch):
    monkeypatch.setattr("pflash.engine.engine.REPLY_STRIDE", 8)
    engine, prompts = stepping_engine(), [random_tokens(length, seed=length) for length in (235, 238)]
    both_run, returns, promise = threading.Barrier(2), [], engine._promises.promise

    def reply(prompt, wait=lambda: None):
        with engine.admitted(prompt, 60, Cancellation()) as reservation:
            prefilled = engine.prefill(prompt.astype(np.int32), [], 60, Cancellation(), reservation)
            wait()
            return list(engine.decode(prefilled, SAMPLED, 60, Cancellation()))

    wanted = list(map(reply, prompts))
    engine._reservations = Reservations(14, 2, 100)  # a page and six spare ones each, but no second page
    engine._promises.promise = lambda it, length: (returns.append(it.is_on_host), promise(it, length))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(reply, prompts, [both_run.wait] * 2)) == wanted
    assert sum(returns) == 1
