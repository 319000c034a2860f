"""Several requests at once."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.engine import scheduler
from pflash.engine.limits import pages_for
from pflash.engine.sampling import Sampling
from pflash.engine.speculation.pace import Pace
from pflash.engine.stream import Stream
from pflash.errors import PflashError
from pflash.runtime.cancellation import Cancellation, CancelledError
from support.decoding import engine_of, guide, random_tokens
from support.scripted import scripted_server
from support.talks import document


def logits_of(engine, prompt, count):
    with engine.admitted(prompt, count, Cancellation()) as reservation:
        prefilled, seen = engine.prefill(prompt.astype(np.int32), [], count, Cancellation(), reservation), []
        list(engine.decode(prefilled, Sampling(temperature=0), count, Cancellation(), watch=seen.append))
    return np.array(seen)


@pytest.mark.parametrize("speculator", ["off", "draft"])
@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])
def test_a_reply_is_the_same_alone_and_in_a_batch(synthetic, fastest, passes, monkeypatch, preset, speculator):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most if evidence else 0)
    path = synthetic(preset, "q4_k")
    prompts = [random_tokens(length, seed=length) for length in (5, 60, 120, 250)]
    wanted = [logits_of(engine_of(path, fastest), prompt, 24) for prompt in prompts]
    draft = synthetic(preset, "q8_0") if speculator == "draft" else None
    engine, ready = engine_of(path, fastest, speculator=speculator, draft=draft), threading.Barrier(4)
    add = engine._batcher.add
    engine._batcher.add = lambda work: (isinstance(work, Stream) and ready.wait(), add(work))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: logits_of(engine, prompt, 24), prompts))
    assert max(count for _, count in passes) > 1
    for got, alone in zip(together, wanted, strict=True):
        assert_array_equal(got, alone)


def test_a_sampled_reply_is_the_same_alone_and_among_64(synthetic, fastest, passes):
    engine, ready = engine_of(synthetic("tiny-qwen35", "q4_k"), fastest, parallel=64), threading.Barrier(64)

    def reply(seed):
        prefilled = engine.prefill(random_tokens(3, seed=seed).astype(np.int32), [], 6, Cancellation())
        sampling = Sampling(1.5, 0.9, 50 * (seed % 2), seed, presence_penalty=seed % 3)
        return list(engine.decode(prefilled, sampling, 6, Cancellation()))

    def add_with_the_others(stream):
        if not isinstance(stream, Stream):
            return add(stream)
        with engine._scheduler.job() if ready.wait() == 0 else nullcontext():  # holds up the first step
            ready.wait()
            add(stream)
            ready.wait()

    alone, add = [reply(seed) for seed in range(0, 64, 9)], engine._batcher.add
    engine._batcher.add = add_with_the_others
    with ThreadPoolExecutor(64) as pool:
        together = list(pool.map(reply, range(64)))
    assert ("DECODE", 64) in passes
    assert together[::9] == alone and len({tuple(tokens) for tokens in together}) == 64


def test_a_stream_goes_on_between_the_blocks_of_a_long_prefill(synthetic, fastest, passes, monkeypatch):
    engine, prompt = engine_of(synthetic("tiny-qwen35"), fastest, chunk=1024), random_tokens(1000).astype(np.int32)
    wanted = engine_of(synthetic("tiny-qwen35"), fastest, chunk=1024).prefill(prompt, [], 1, Cancellation()).logits
    short, tokens, counts, pause = engine.prefill(prompt[::100], [], 8000, Cancellation()), [], [], scheduler.Job.pause
    stream = engine.decode(
        short, Sampling(), 8000, Cancellation(), guide(accept=lambda token: not tokens.append(token))
    )
    next(stream), next(stream)

    def pause_for_the_waiting_stream(job):
        while not engine._scheduler._waiting:
            pass
        counts.append(len(tokens))
        pause(job)

    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    monkeypatch.setattr(scheduler.Job, "pause", pause_for_the_waiting_stream)
    assert_array_equal(engine.prefill(prompt, [], 1, Cancellation()).logits, wanted)
    stream.close()
    assert np.diff(counts).tolist() == [1] * 7  # a token at each pause: before the pass, and between its blocks
    assert len(tokens) < 8000


def test_a_failing_reply_ends_alone(synthetic, cpu):
    engine, prompt = engine_of(synthetic("tiny-llama"), cpu), random_tokens(9)
    rows = iter(range(5))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(logits_of, engine, prompt, 200)
        prefilled = engine.prefill(prompt.astype(np.int32), [], 9, Cancellation())
        with pytest.raises(ZeroDivisionError):
            list(engine.decode(prefilled, Sampling(), 9, Cancellation(), watch=lambda _: 1 / (3 - next(rows))))
    assert len(other.result()) == 200


@pytest.mark.parametrize("fault", [CancelledError, PflashError])
def test_a_reply_that_ends_early_frees_its_memory_without_the_garbage_collector(synthetic, cpu, fault):
    engine, calls = engine_of(synthetic("tiny-qwen35"), cpu, cache_slots=0), iter(range(9))

    def allowed(_):
        if next(calls) == 3:
            raise fault

    gc.disable()
    try:
        with suppress(fault):
            prefilled = engine.prefill(random_tokens(9).astype(np.int32), [], 9, Cancellation())
            list(engine.decode(prefilled, Sampling(), 9, Cancellation(), guide(allowed)))
        del prefilled
        assert next(calls) == 4 and (engine._decoder.pages_in_use, engine._decoder.states_in_use) == (0, 0)
    finally:
        gc.enable()


def test_requests_with_one_long_prefix_read_it_once(synthetic, cpu):
    engine, shared = engine_of(synthetic("tiny-qwen35"), cpu), random_tokens(1200)
    prompts = [np.append(shared, random_tokens(9, seed=seed)).astype(np.int32) for seed in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        cached = pool.map(lambda prompt: engine.prefill(prompt, [1200, 1205], 1, Cancellation()).cached_tokens, prompts)
    assert sorted(cached) == [0, 1200, 1200]


def test_requests_wait_for_memory_and_none_fails(synthetic):
    """The pool holds little more than one of these, and the device nothing else."""
    flags = {"max_context": 16384, "parallel": 4, "cache_mib": 1, "memory_limit": "200M"}
    with scripted_server(synthetic("tiny-llama"), **flags) as server, ThreadPoolExecutor(4) as pool:
        engine, running, most = server.service.target.engine, [], []
        prefill = engine.prefill

        def noting_the_pages(*given):
            prefilled = prefill(*given)
            most.append(sum(reservation.taken for reservation in engine._reservations._running))
            return prefilled

        engine.prefill = noting_the_pages
        server.says("Yes.")
        for number in range(6):
            running.append(pool.submit(server.ask, document(9, f"text{number}_"), max_tokens=9000))
        assert [request.result().choices[0].message.content for request in running] == ["Yes."] * 6
    assert 0 < max(most) < pages_for(9000) < server.service.plan.pages < 3 * pages_for(9000)


@pytest.mark.setting("parallel")
def test_that_many_requests_run_at_once(synthetic):
    with scripted_server(synthetic("tiny-llama"), parallel=2) as server, ThreadPoolExecutor(3) as pool:
        server.may_prefill.clear()
        replies = [pool.submit(server.ask, f"Hello {number}.") for number in range(3)]
        server.await_status(
            lambda status: sorted(entry["stage"] for entry in status["live"]) == ["prefill", "prefill", "queue"]
        )
        server.may_prefill.set()
        together = [reply.result().choices[0].message.content for reply in replies]
        assert together == [server.ask(f"Hello {number}.").choices[0].message.content for number in range(3)]


def test_passes_are_smaller_deep_in_a_prompt(synthetic, fastest, monkeypatch):
    engine, sizes, make = engine_of(synthetic("tiny-llama"), fastest, chunk=256), [], _native.Feed
    monkeypatch.setattr("pflash.engine.prefilling._DEEP_TOKENS", 128)
    monkeypatch.setattr(_native, "Feed", lambda *given, **named: sizes.append(len(given[1])) or make(*given, **named))
    engine.prefill(random_tokens(601).astype(np.int32), [], 1, Cancellation())
    assert sizes == [256, 128, 128, 88, 1]
