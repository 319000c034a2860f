"""A short request beside long ones, by the order of events."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pflash import _native
from pflash.engine import engine as engine_module
from pflash.engine import scheduler
from pflash.engine.reservations import Reservations
from pflash.engine.sampling import Sampling
from pflash.engine.scheduler import Job, Priority
from pflash.engine.speculation.pace import Pace
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Disk, Shelf
from support.decoding import CancelledAfter, engine_of, random_tokens
from support.scripted import scripted_server
from support.talks import document
from support.waiting import wait_until


@pytest.mark.parametrize(("compresses", "parallel"), [(True, 4), (False, 4), (False, 1)])
def test_a_greeting_is_answered_inside_the_first_pass_of_four_long_prompts(
    synthetic, monkeypatch, compresses, parallel
):
    pauses, answered, pause = [], threading.Event(), Job.pause

    def held_at_the_second(job):
        """It keeps offering the device, and does no more work."""
        pauses.append(job.priority)
        if job.priority == Priority.LONG and pauses.count(Priority.LONG) >= 2:
            wait_until(lambda: pause(job) or answered.is_set())
        pause(job)

    flags = {"parallel": parallel, "max_context": 4096} | ({"threshold": 600} if compresses else {})
    with scripted_server(synthetic("tiny-llama"), compresses, **flags) as server, ThreadPoolExecutor(4) as pool:
        wanted = server.ask("hi").choices[0].message
        server.service.forget()
        monkeypatch.setattr(Job, "pause", held_at_the_second)
        readings, start = [], _native.ReadingPass
        monkeypatch.setattr(_native, "ReadingPass", lambda *given: readings.append(1) or start(*given))
        long = [pool.submit(server.ask, document(40, f"text{number}_") + "\nWhich?") for number in range(4)]
        try:
            server.await_status(lambda status: len(status["live"]) == 4 and len(pauses) >= 2)
            assert server.ask("hi", timeout=30).choices[0].message == wanted
            assert not any(request.done() for request in long) and len(readings) == compresses
        finally:
            answered.set()
        assert all(("pflash" in request.result().usage.timings) == compresses for request in long)


def test_a_restore_reads_its_files_while_the_device_is_free(synthetic, cpu, tmp_path, monkeypatch):
    prompt, disk = random_tokens(800).astype(np.int32), Disk(tmp_path, 10**9, 3600)
    engine = engine_of(synthetic("tiny-qwen35"), cpu, disk)
    engine.prefill(prompt, [790], 1, Cancellation())
    disk.close(60)

    engine, was_busy, read = engine_of(synthetic("tiny-qwen35"), cpu, Disk(tmp_path, 10**9, 3600)), [], Shelf.read
    monkeypatch.setattr(Shelf, "read", lambda *given: was_busy.append(engine._scheduler.is_busy) or read(*given))
    assert engine.prefill(prompt, [790], 1, Cancellation()).cached_tokens == 790
    assert was_busy == [False] * 6  # the list, four pages and the recurrent state


def test_a_crowd_in_a_small_pool_gets_the_replies_that_each_gets_alone(synthetic, cpu, monkeypatch):
    """Some leave halfway. Nobody is left waiting, and the pool is never overdrawn."""
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0.001)
    seeded, engine = random.Random(0), engine_of(synthetic("tiny-llama"), cpu, chunk=600, cache_slots=0)
    prompts = [random_tokens(length, seed=length).astype(np.int32) for length in (9, 40, 300, 700, 1300)]
    engine._reservations, in_use = Reservations(20, 2), []

    def reply(prompt, cancellation):
        try:
            with engine.admitted(prompt, 6, cancellation) as reservation:
                prefilled = engine.prefill(prompt, [], 6, cancellation, reservation)
                in_use.append(sum(other.taken for other in engine._reservations._running))
                return list(engine.decode(prefilled, Sampling(temperature=0), 6, cancellation))
        except CancelledError:
            return None

    wanted, chosen = [reply(prompt, Cancellation()) for prompt in prompts], seeded.choices(range(5), k=20)
    leaves = [CancelledAfter(seeded.randrange(8)) if number % 3 == 0 else Cancellation() for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        together = list(pool.map(reply, [prompts[index] for index in chosen], leaves, timeout=120))
    for index, tokens, cancellation in zip(chosen, together, leaves, strict=True):
        assert tokens == wanted[index] or (tokens is None and isinstance(cancellation, CancelledAfter))
    assert max(in_use) <= 20 and not engine._reservations._running and not engine._scheduler.holders


@pytest.mark.parametrize("speculator", ["off", "draft"])
def test_a_reply_starts_beside_one_that_has_most_pages_and_goes_on_after_it(synthetic, cpu, monkeypatch, speculator):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most if evidence else 0)
    monkeypatch.setattr(engine_module, "REPLY_STRIDE", 20)
    path, prompt, got = synthetic("tiny-qwen35"), random_tokens(230).astype(np.int32), []
    engine = engine_of(path, cpu, speculator=speculator, draft=path if speculator == "draft" else None)
    engine._reservations = Reservations(45, 4)  # the reply's second page is one too many

    def reply(tokens):
        with engine.admitted(prompt, 8000, Cancellation()) as reservation:
            prefilled = engine.prefill(prompt, [], 8000, Cancellation(), reservation)
            tokens.extend(engine.decode(prefilled, Sampling(temperature=0), 40, Cancellation()))

    with ThreadPoolExecutor(1) as pool:
        with engine._reservations.reserved(38, 38, 9000, Cancellation()):
            request = pool.submit(reply, got)
            wait_until(lambda: engine._reservations._waiting and len(got) == 20)
        request.result(60)
    reply(wanted := [])
    assert got == wanted and len(got) == 40


def test_every_route_refuses_a_prompt_past_the_limit_without_encoding_it(synthetic, monkeypatch):
    text, sizes = "".join(random.Random(0).choices("0123456789,.\n", k=600_000)), []
    messages = [{"role": "user", "content": text}]
    prefill = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text + "1"}]
    with scripted_server(synthetic("tiny-llama"), max_raw_tokens=100_000) as server:
        tokenizer = server.service.renderer.tokenizer
        run = tokenizer._run
        monkeypatch.setattr(tokenizer, "_run", lambda texts: sizes.extend(map(len, texts)) or run(texts))
        for route, body in [
            ("/v1/chat/completions", {"messages": messages}),
            ("/v1/completions", {"prompt": text}),
            ("/v1/responses", {"input": text}),
            ("/v1/messages", {"messages": messages}),
            ("/v1/messages", {"messages": prefill}),
            ("/v1/messages/count_tokens", {"messages": prefill}),
            ("/v1/messages/count_tokens", {"messages": messages}),
        ]:
            sizes.clear()
            tokenizer.forget()
            assert server.send(route, body | {"max_tokens": 1})[0] == 400, route
            assert sum(sizes) < 100_000, route
