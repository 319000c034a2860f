"""Prefill that nobody has asked for yet, and how it gives way."""

import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from pflash.engine import prefix_cache
from pflash.engine.read_ahead import Reading
from pflash.engine.scheduler import Job, Priority
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Disk
from support.decoding import CancelledAfter, engine_of, random_tokens, worst_row_error

BOTH = pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])


def text(count, seed):
    return random_tokens(count, seed=seed).astype(np.int32)


@pytest.fixture
def engine_for(synthetic, cpu):
    def make(preset="tiny-llama", pages=None, device=cpu, disk=None, **flags):
        engine = engine_of(synthetic(preset, "q8_0"), device, disk, **{"chunk": 128, "max_context": 2048} | flags)
        engine._promises._limits = replace(engine._limits, pages=pages or engine._limits.pages)
        return engine

    return make


def ask(engine, tokens):
    return engine.prefill(tokens, [len(tokens) - 3], 1, Cancellation())


def read(engine, tokens, stops=(), since=None):
    """The tokens of each pass; None if there is no room."""
    passes, since = [], since or time.monotonic()
    while step := engine.ahead.step(Reading(tokens, list(stops)), since, Cancellation()):
        passes.append(step.read)
        if not step.left:
            return passes
    return None


@contextmanager
def interrupted(monkeypatch, work):
    """By other work, at the first pause or the first reading of a file."""
    pause, aside, left = Job.pause, Job.aside, [work]

    def meet(job):
        if job.priority == Priority.IDLE and left:
            with aside(job):
                left.pop()()

    with monkeypatch.context() as patch:
        patch.setattr(Job, "pause", lambda job: meet(job) or pause(job))
        patch.setattr(Job, "aside", lambda job: meet(job) or aside(job))
        yield
    assert not left


@BOTH
def test_a_request_goes_on_from_what_was_read_ahead_and_agrees_with_no_cache(engine_for, fastest, preset):
    engine, prompt = engine_for(preset, device=fastest), text(340, 1)
    assert read(engine, prompt[:320], [200]) == [128, 72, 120] and len(engine.cache) == 2
    assert engine.cache.restorable(np.append(prompt[:200], prompt[:9])) == 200
    got, wanted = ask(engine, prompt), ask(engine_for(preset, device=fastest, cache_slots=0), prompt)
    assert got.cached_tokens == 320 and worst_row_error(got.logits, wanted.logits) < 2e-2


@pytest.mark.parametrize("count", [100, 520])
def test_a_short_request_runs_between_two_blocks_of_a_pass_which_then_goes_on(engine_for, monkeypatch, count):
    engine = engine_for(chunk=1024)
    with interrupted(monkeypatch, lambda: ask(engine, text(20, 2))):
        assert read(engine, text(count, 1)) == [count]


@pytest.mark.parametrize("work", ["long request", "parking", "last place", "forgetting"])
def test_a_pass_is_given_up_for_whatever_needs_its_memory(engine_for, fastest, monkeypatch, work):
    engine, pages = engine_for(chunk=1024, device=fastest, parallel=1 if work == "last place" else 4), []

    def need():
        if work == "parking":
            with engine._scheduler.job(), engine.parked():
                pass
        elif work == "forgetting":
            engine.forget()
        else:
            ask(engine, text(520 if work == "long request" else 20, 2))
        engine.cache.clear()
        pages.append(engine._decoder.pages_in_use)

    with interrupted(monkeypatch, need):
        assert read(engine, text(520, 1)) == [0, 520] and pages == [0]


@pytest.mark.parametrize("from_disk", [False, True])
def test_a_request_takes_the_pages_at_once_and_stays_within_the_pool(engine_for, monkeypatch, tmp_path, from_disk):
    disk, wanted = Disk(tmp_path, 1 << 30, 0) if from_disk else None, text(1100, 1)
    engine, in_use = engine_for(chunk=1024, pages=8, disk=disk), []
    if disk:
        read(engine, wanted)
        disk.close(60)
        disk.in_background = lambda job: None
        engine.cache.clear()

    def request():
        with engine.admitted(prompt := text(20, 2), 1, Cancellation()) as reservation:
            engine.prefill(prompt, [17], 1, Cancellation(), reservation)
        in_use.append(engine._decoder.pages_in_use)

    with interrupted(monkeypatch, request):
        assert engine.ahead.step(Reading(wanted, []), time.monotonic(), Cancellation()) == (0, 1100)
    assert in_use[0] <= 2


def test_it_waits_for_a_live_conversations_pages_until_that_is_outdated(engine_for, monkeypatch):
    engine, live, wanted = engine_for(pages=12), text(300, 1), text(2000, 2)
    ask(engine, live)
    assert read(engine, wanted) is None and engine.cache.restorable(live) == 297
    monkeypatch.setattr(prefix_cache, "LIVE_SECONDS", 0)
    assert engine.ahead.step(Reading(wanted, []), time.monotonic(), Cancellation()).read == 128


def test_the_more_recent_conversation_gets_the_room_and_nothing_is_dropped_in_vain(engine_for):
    engine, older, newer = engine_for(pages=4), text(300, 1), text(300, 2)
    read(engine, older, since=(then := time.monotonic()))
    assert read(engine, text(900, 3)) is None and engine.cache.restorable(older) == 300
    assert read(engine, newer) and read(engine, older, since=then) is None
    assert [engine.cache.restorable(tokens) for tokens in (older, newer)] == [0, 300]


def test_it_takes_no_slot_of_a_request_and_loses_none_to_one(engine_for):
    engine, live, wanted = engine_for(cache_slots=2), text(40, 1), text(40, 2)
    ask(engine, live)
    read(engine, wanted)
    assert ask(engine, live).cached_tokens == 40
    ask(engine, text(40, 3))
    assert engine.cache.restorable(wanted) == 40


def test_a_request_that_needs_pages_drops_what_was_read_ahead_before_an_older_live_snapshot(engine_for):
    engine, live, guess = engine_for(pages=11), text(40, 1), text(300, 2)
    ask(engine, live)
    read(engine, guess)
    ask(engine, text(40, 3))
    assert [engine.cache.restorable(tokens) for tokens in (live, guess)] == [37, 0]


def test_a_cancelled_pass_frees_its_memory_and_the_passes_before_it_stay(engine_for):
    engine, reading = engine_for("tiny-qwen35"), Reading(text(300, 1), [])
    engine.ahead.step(reading, time.monotonic(), Cancellation())
    with pytest.raises(CancelledError):
        engine.ahead.step(reading, time.monotonic(), CancelledAfter(6))
    assert (engine._decoder.pages_in_use, engine._decoder.states_in_use) == (1, 1)
    assert read(engine, reading.tokens) == [128, 44]
