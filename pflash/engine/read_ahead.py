"""Prefills tokens that no request has asked for yet, one pass at a time, while the device has nothing else to do.

The memory plan has no room for this work. So whoever has the device may take its memory away, in the middle of a pass.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pflash import _native
from pflash.engine.limits import FEW_TOKENS, SHORT_TOKENS, SLICE_BYTES
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.engine.sight import Sight, images_within, stretch_end
from pflash.engine.snapshot import Snapshot
from pflash.models.tokenizer import Tokens
from pflash.prompt.images import PlacedImage
from pflash.runtime.cancellation import Cancellation

# A request waits for one block of a pass, whose time grows with the pass's tokens and with their depth.
_MOST_TOKENS, _MOST_TOKENS_TIMES_DEPTH = 4096, 4096 * 131072


@dataclass(frozen=True)
class Reading:
    tokens: Tokens
    stops: list[int]  # where a request may part from them, ascending
    images: Sequence[PlacedImage] = ()  # their pixels are not saved, so one from before a restart has none


class Step(NamedTuple):
    read: int
    left: int


class ReadAhead:
    def __init__(
        self,
        decoder: _native.Decoder,
        blocks: int,
        chunk: int,
        cache: PrefixCache,
        scheduler: Scheduler,
        usable_pages: Callable[[], int],
        sight: Sight | None = None,
    ) -> None:
        """`usable_pages` may be in use, once running requests have what they were promised."""
        self._decoder, self._blocks, self._chunk = decoder, blocks, min(chunk, _MOST_TOKENS)
        self._cache, self._scheduler, self._usable_pages, self._sight = cache, scheduler, usable_pages, sight
        self._held: list[object] = []  # the only lasting references to the step's sequence and pass
        self._is_long: bool | None = None  # of that pass

    def await_idleness(self, cancellation: Cancellation) -> None:
        with self._scheduler.job(Priority.IDLE, 0, cancellation):
            cancellation.check()

    def step(self, reading: Reading, since: float, cancellation: Cancellation) -> Step | None:
        """Goes on from what the cache has. None if there is no room. `since` is when the conversation was last active,
        by `time.monotonic`."""
        with self._scheduler.job(Priority.IDLE, 0, cancellation) as job:
            cancellation.check()
            try:
                with suppress(ReferenceError):  # the memory was taken
                    return self._step(job, reading, since)
                return Step(0, len(reading.tokens) - self._cache.longest_in_memory(reading.tokens)[1])
            finally:
                self.give_way()

    def give_way(self, to_tokens: int | None = None) -> None:
        """Frees the step's memory; or only if a pass of that many tokens needs it. The caller has the device."""
        if to_tokens is None or (to_tokens > SHORT_TOKENS) == self._is_long:
            self._held, self._is_long = [], None

    def save_progress(self) -> None:
        with self._scheduler.job():
            self._cache.save_passing()

    def _step(self, job: Job, reading: Reading, since: float) -> Step | None:
        tokens, cache = reading.tokens, self._cache
        origin, start = cache.longest_in_memory(tokens)
        if len(tokens) - start <= FEW_TOKENS and all(stop <= start for stop in reading.stops):
            return Step(0, 0)
        if (on_disk := cache.longest_on_disk(tokens)) > start:
            origin, start = None, 0
        sequence = origin.sequence.prefix(start) if origin else self._decoder.new_sequence()
        saved_pages, replaced = origin.saved_pages_before(start) if origin else [], origin and weakref.ref(origin)
        forks = sum(stop > start for stop in reading.stops) + (1 if origin and origin.is_passing else 2)
        new_states = 0 if origin and origin.is_passing and origin.sequence.has_state_on_device else 1
        del origin  # so that it can leave the cache, and free its pages
        if not cache.make_room_ahead(sequence, tokens, forks, since, self._usable_pages()):
            return None
        sequence = self._hold(sequence)
        if on_disk > start:
            with cache.expecting(job, 1, on_disk):
                if loaded := cache.read_saved(job, tokens[:on_disk], sequence):
                    cache.add_ahead(loaded, since)
            return Step(0, len(tokens) - on_disk * bool(loaded))
        while not sequence.bring_back(SLICE_BYTES):
            job.pause_or_stop()

        stop = next((stop for stop in reading.stops if stop > start), len(tokens))
        end = min(stop, start + max(1, min(self._chunk, _MOST_TOKENS_TIMES_DEPTH // (start + 1))))
        end = stretch_end(reading.images, tokens, start, end, stop, self._chunk)
        inserts, size = [], self._chunk
        if self._sight and (images := images_within(reading.images, tokens, start, end)):
            with job.holding(self._sight):
                inserts = self._sight.inserts(job, images)
            size = end - start if self._sight.reads_at_once else size
        elif (tokens[start:end] < 0).any():
            return Step(0, 0)
        sequence = sequence.fork()  # a feed takes no proxy
        self.give_way()
        pieces = [tokens[at : min(end, at + size)] for at in range(start, end, size)]  # several of a large image
        feeds = self._hold(deque(_native.Feed(sequence, piece, inserts=inserts) for piece in pieces))
        sequence, inserts = self._hold(sequence), []
        for piece in pieces:
            self._decoder.unpark()
            running = self._hold(_native.Pass(self._decoder, [feeds.popleft()], _native.Phase.PREFILL))
            self._is_long = len(piece) > SHORT_TOKENS
            for block in range(1, self._blocks):
                running.run_until(block)
                job.pause_or_stop()
            running.finish()
        with cache.expecting(job, new_states, end):
            snapshot = Snapshot(tokens[:end].copy(), sequence.fork(), None, saved_pages, is_passing=end < stop)
            cache.add_ahead(snapshot, since, replaced() if replaced else None)
        if end == stop:
            cache.save(snapshot)
        return Step(end - start, len(tokens) - end)

    def _hold(self, thing: object) -> Any:
        self._held.append(thing)
        return weakref.proxy(thing)
