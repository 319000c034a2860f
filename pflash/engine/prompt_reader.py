"""Takes a request's prompt from the best snapshot to the logits of its reply's first token."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from pflash import _native
from pflash.engine.batcher import Batcher
from pflash.engine.ending import Ending
from pflash.engine.limits import FEW_TOKENS, SHORT_TOKENS, Limits
from pflash.engine.prefilling import Prefiller
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.promises import Promises, with_spares
from pflash.engine.read_ahead import ReadAhead
from pflash.engine.reservations import Reservation
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.engine.sight import Sight, images_within, stretch_end
from pflash.engine.snapshot import Snapshot
from pflash.engine.stream import Logits
from pflash.models.tokenizer import Tokens, shared_length
from pflash.prompt.images import PlacedImage, outside_embeddings
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation, CancelledError

_LEAST_SNAPSHOT_GAP = 128  # tokens; a cut costs one more pass over the weights


@dataclass(frozen=True)
class _Prefill:
    job: Job
    reservation: Reservation | None
    prompt: Tokens
    sequence: _native.Sequence
    saved_pages: list[str]  # of the snapshot that it started from
    logits: Logits | None  # if that was of this very prompt
    images: Sequence[PlacedImage] = ()


@dataclass
class PromptReader:
    _decoder: _native.Decoder
    _is_gpu: bool
    _limits: Limits
    _scheduler: Scheduler
    _prefiller: Prefiller
    _batcher: Batcher
    _promises: Promises
    _cache: PrefixCache
    _ahead: ReadAhead
    _sight: Sight | None
    _being_read: dict[threading.Event, Tokens] = field(default_factory=dict)  # the earliest first; set at the end

    def read(
        self,
        prompt: Tokens,
        boundaries: Sequence[int],
        room: int,
        cancellation: Cancellation,
        reservation: Reservation | None,
        images: Sequence[PlacedImage],
    ) -> tuple[_native.Sequence, Logits, int]:
        """Returns a sequence that may grow to `room` tokens, its logits, and how many of its tokens were cached."""
        after_images = max((at + len(image.tokens) for at, image in images), default=0)
        final = min(max(boundaries[-1], after_images) if boundaries else len(prompt), len(prompt) - 1)
        with self._reading(prompt[:final], not reservation or reservation.is_long, cancellation):
            restorable = self._cache.restorable(prompt[:final])
            new_tokens = len(prompt) - restorable
            with self._scheduler.job(Priority.of(new_tokens), new_tokens, cancellation) as job:
                if reservation and not reservation.take(with_spares(restorable)):
                    with job.aside():
                        reservation.wait_for(with_spares(restorable))
                work = replace(self._start(job, reservation, prompt, final), images=images)
                cached = work.sequence.length
                job.priority, job.tokens_left = Priority.of(len(prompt) - cached), len(prompt) - cached
                return work.sequence, self._read_rest(work, [*boundaries[:-1], final], room), cached

    @contextmanager
    def _reading(self, tokens: Tokens, may_wait: bool, cancellation: Cancellation) -> Iterator[None]:
        """Waits for earlier requests that are reading the same long prefix, to start from their snapshot."""
        self._being_read[own := threading.Event()] = tokens
        try:
            for ended, other in self._being_read.copy().items() if may_wait else ():
                if ended is own:
                    break
                shared = shared_length(other, tokens)
                while shared >= self._cache.restorable(tokens) + SHORT_TOKENS and not ended.wait(POLL_SECONDS):
                    cancellation.check()
            yield
        finally:
            del self._being_read[own]
            own.set()

    def _start(self, job: Job, reservation: Reservation | None, prompt: Tokens, final: int) -> _Prefill:
        """From the snapshot that has most of the prompt, if there is one."""
        whole = self._cache.whole_prompt(prompt)
        origin, cached = (whole, len(prompt)) if whole else self._restore(job, prompt[:final])
        if origin is None:
            return _Prefill(job, reservation, prompt, self._decoder.new_sequence(), [], None)
        sequence = origin.sequence.prefix(cached)
        self._cache.use(origin)
        return _Prefill(job, reservation, prompt, sequence, origin.saved_pages_before(cached), origin.logits)

    def _restore(self, job: Job, tokens: Tokens) -> tuple[Snapshot | None, int]:
        while (on_disk := self._cache.longest_on_disk(tokens)) > self._cache.longest_in_memory(tokens)[1]:
            self._promises.make_room(on_disk)
            if loaded := self._cache.read_saved(job, tokens[:on_disk], self._decoder.new_sequence()):
                with self._cache.expecting(job, 1, on_disk):
                    self._cache.use(loaded)
                return loaded, on_disk
        return self._cache.longest_in_memory(tokens)

    def _extend(self, work: _Prefill, end: int, remembers: bool = True) -> None:
        """Remembers the result, or what was finished when the client left: it will probably try again."""
        sequence, begin = work.sequence, work.sequence.length
        with suppress(CancelledError):
            while (start := sequence.length) < end:
                work.job.cancellation.check()
                farthest = min(end, start + self._prefiller.most_tokens(start))
                self._read(work, stretch_end(work.images, work.prompt, start, farthest, end, self._limits.chunk))
        is_resumable = not sequence.is_on_host and sequence.length == outside_embeddings(work.prompt, sequence.length)
        if remembers and is_resumable and sequence.length > begin:
            with self._cache.expecting(work.job, 1, sequence.length):
                tokens = work.prompt[: sequence.length].copy()
                self._cache.add(Snapshot(tokens, sequence.fork(), None, work.saved_pages))
        if sequence.length < end:
            raise CancelledError

    def _read(self, work: _Prefill, end: int, logit_rows: int = 0) -> Logits:
        self._promises.allow(work.job, work.reservation, work.sequence, end)
        job, tokens = work.job, work.prompt[work.sequence.length : end]
        if self._sight and (images := images_within(work.images, work.prompt, work.sequence.length, end)):
            with job.holding(self._sight):
                self._ahead.give_way()
                inserts = self._sight.inserts(job, images)
                return self._prefiller.read(job, work.sequence, tokens, logit_rows, inserts, self._sight.reads_at_once)
        if len(tokens) > SHORT_TOKENS or self._is_gpu:  # a CPU plans a short pass per place
            self._ahead.give_way(len(tokens))
        return self._prefiller.read(job, work.sequence, tokens, logit_rows)

    def _read_rest(self, work: _Prefill, boundaries: list[int], room: int) -> Logits:
        """Leaves a snapshot at the boundaries and at the end, and the sequence able to grow to `room` tokens."""
        prompt, sequence, final = work.prompt, work.sequence, boundaries[-1]
        is_new, most = work.logits is None, self._limits.stepping.prompt_tokens

        def reached(logits: Logits | None) -> None:
            if is_new:
                saved_pages = work.saved_pages if logits is None else []
                self._cache.add(Snapshot(prompt[: sequence.length].copy(), sequence.fork(), logits, saved_pages))
            if logits is not None:
                self._cache.keep_warm(prompt[:boundary] for boundary in boundaries)

        for boundary in boundaries[:-1]:
            if sequence.length + _LEAST_SNAPSHOT_GAP <= boundary < final:
                self._extend(work, boundary)
        if len(prompt) - sequence.length > most or (prompt[sequence.length :] < 0).any():
            # This cut is made with the cache off too, so that it never changes which kernels a token meets.
            self._extend(work, final)
        logits, left = work.logits, len(prompt) - sequence.length
        if left > max(FEW_TOKENS, most):
            self._extend(work, len(prompt) - (left - 1) % self._limits.chunk - 1, remembers=False)
            logits = self._read(work, len(prompt), logit_rows=1)[0].copy()  # the decoder wants its buffer back
        self._promises.allow(work.job, work.reservation, sequence, room)
        if logits is not None:
            reached(logits)
            return logits
        ending = Ending(sequence, prompt[-left:], mark := max(0, final - sequence.length), reached)
        with self._cache.expecting(work.job, mark > 0, final):
            self._batcher.add(ending)
            self._scheduler.release(work.job)  # it stays open, which keeps idle work out
            return ending.logits()
