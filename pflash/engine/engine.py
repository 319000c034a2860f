"""Prefill and decode on the target. Each request calls it from a thread of its own."""

import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.batcher import Batcher
from pflash.engine.ending import Ending
from pflash.engine.limits import FEW_TOKENS, REPLY_STRIDE, SHORT_TOKENS, SPARE_PAGES, Limits, pages_for
from pflash.engine.prefilling import Prefiller
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.read_ahead import ReadAhead
from pflash.engine.reservations import Reservation, Reservations
from pflash.engine.sampling import Sampler, Sampling
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.engine.sight import Sight, images_within, stretch_end
from pflash.engine.snapshot import Snapshot
from pflash.engine.speculation.draft_model import DraftModel, DraftModelSpeculator
from pflash.engine.speculation.lookup import Lookup
from pflash.engine.speculation.pace import Costs
from pflash.engine.speculation.speculator import PredictionBlock, Speculator
from pflash.engine.stream import Guide, Logits, Picker, Stream, Tally
from pflash.models.fp8 import Fp8
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens, shared_length
from pflash.models.vision.projector import Projector
from pflash.prompt.images import PlacedImage, outside_embeddings
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation, CancelledError
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk
from pflash.runtime.memory import host_bytes

_LEAST_SNAPSHOT_GAP = 128  # tokens; a cut costs one more pass over the weights


@dataclass(frozen=True)
class Prefilled:
    prompt: Tokens
    sequence: _native.Sequence
    logits: Logits  # of the reply's first token
    cached_tokens: int
    tally: Tally
    reservation: Reservation | None  # with one, it has pages for the reply's first stride only
    raw_prompt: Tokens | None = None  # if compression left something out


@dataclass(frozen=True)
class _Prefill:
    job: Job
    reservation: Reservation | None
    prompt: Tokens
    sequence: _native.Sequence
    saved_pages: list[str]  # of the snapshot that it started from
    logits: Logits | None  # if that was of this very prompt
    images: Sequence[PlacedImage] = ()


class Engine:
    def __init__(
        self,
        target: ModelFile,
        devices: Mapping[str, Device],
        scheduler: Scheduler,
        limits: Limits,
        settings: Settings,
        disk: Disk | None = None,
        draft_model: DraftModel | None = None,
        projector: Projector | None = None,
    ) -> None:
        """Devices go by role."""
        device, where = devices["target"], limits.placement.on({role: it.backend for role, it in devices.items()})
        self._scheduler, self._limits, self._draft_model = scheduler, limits, draft_model
        self.context, self._is_gpu, fp8 = limits.context, device.is_gpu, Fp8.of(settings)
        self._decoder = load_decoder(target, where, kv=limits.kv, predicts=limits.speculator == "mtp", fp8=fp8)
        self._prefiller = Prefiller(self._decoder, device, limits.chunk)
        self.sight = Sight(projector, device) if projector else None
        self._batcher, self._costs = Batcher(self._decoder, scheduler, limits.stepping), Costs()
        self._reservations = Reservations(limits.pages, limits.parallel, limits.spilled_pages)
        self._allowed_lengths = weakref.WeakKeyDictionary[_native.Sequence, int]()  # of the running requests
        self._being_read: dict[threading.Event, Tokens] = {}  # the earliest first; each event is set at the end
        self._use(PrefixCache(self._decoder), target)
        if device.is_gpu:
            self._warm_up()

        saved = None
        if disk and settings.cache_slots:
            # The prediction block's part of a recurrent state lies before the last stage's.
            mtp = "+mtp" + "".join(f"@{start}" for start in self._decoder.stage_ends[-2:-1])
            layout = "/".join(dict.fromkeys(limits.kv)) + mtp * self._decoder.predicts + fp8.mark
            saved = SavedSnapshots(disk, target.file, layout, device, scheduler, settings)
        max_bytes = limits.cache_bytes if settings.cache_mib is None else settings.cache_mib << 20 or sys.maxsize
        # A card's room for pages says nothing of the host's, where a state can take a gigabyte.
        spilled = (
            host_bytes() // 2
            if device.is_gpu and settings.cache_mib is None and self._decoder.recurrent_bytes
            else sys.maxsize
        )
        cache = PrefixCache(
            self._decoder, settings.cache_slots, max_bytes, limits.cached_states, saved, device.is_gpu, spilled
        )
        self._use(cache, target)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """The caller has the device. If the weights cannot come back now, the next pass tries again."""
        self.ahead.give_way()
        self._decoder.park()
        try:
            yield
        finally:
            self._decoder.unpark()

    def admitted(
        self, prompt: Tokens, reply_tokens: int, cancellation: Cancellation
    ) -> AbstractContextManager[Reservation]:
        """Waits for a place. Requests that run side by side need one, and pass it to `prefill`."""
        new_tokens = len(prompt) - self.cache.restorable(prompt)
        at_once = _pages(len(prompt) + REPLY_STRIDE) if new_tokens <= SHORT_TOKENS else 0
        return self._reservations.reserved(_pages(len(prompt) + reply_tokens), at_once, new_tokens, cancellation)

    def prefill(
        self,
        prompt: Tokens,
        boundaries: Sequence[int],
        reply_tokens: int,
        cancellation: Cancellation,
        reservation: Reservation | None = None,
        images: Sequence[PlacedImage] = (),
    ) -> Prefilled:
        """`boundaries` are where later prompts may part from this one, ascending; the last opens the reply."""
        after_images = max((at + len(image.tokens) for at, image in images), default=0)
        final = min(max(boundaries[-1], after_images) if boundaries else len(prompt), len(prompt) - 1)
        with self._reading(prompt[:final], not reservation or reservation.is_long, cancellation):
            restorable = self.cache.restorable(prompt[:final])
            new_tokens = len(prompt) - restorable
            with self._scheduler.job(Priority.of(new_tokens), new_tokens, cancellation) as job:
                if reservation and not reservation.take(_pages(restorable)):
                    with job.aside():
                        reservation.wait_for(_pages(restorable))
                work = replace(self._start(job, reservation, prompt, final), images=images)
                cached = work.sequence.length
                job.priority, job.tokens_left = Priority.of(len(prompt) - cached), len(prompt) - cached
                room = len(prompt) + (min(reply_tokens, REPLY_STRIDE) if reservation else reply_tokens)
                logits = self._read_rest(work, [*boundaries[:-1], final], room)
        return Prefilled(prompt, work.sequence, logits, cached, Tally(), reservation)

    def decode(
        self,
        prefilled: Prefilled,
        sampling: Sampling,
        max_tokens: int,
        cancellation: Cancellation,
        guide: Guide | None = None,
        watch: Callable[[Logits], None] | None = None,
    ) -> Generator[int, None, None]:
        """Every token is drawn from the target's own logits, in order, so neither guesses nor other streams can change
        the reply. Closing the generator ends it."""
        picker = Picker(Sampler(sampling), len(prefilled.logits), cancellation, guide, watch)
        picker.accept(picker.order(lambda: prefilled.logits).draw(prefilled.logits))
        yield picker.token
        if not picker.goes_on or max_tokens <= 1:
            return
        sequence, reservation, end = prefilled.sequence, prefilled.reservation, len(prefilled.prompt) + max_tokens
        speculator, allowed = self._speculator(prefilled, cancellation), min(end, self._allowed_lengths[sequence])

        def more() -> int:
            """The tokens of another stride, if their pages can be had now."""
            nonlocal allowed
            before, wanted = allowed, min(end, allowed + REPLY_STRIDE)
            if wanted > allowed and (not reservation or reservation.take(_pages(wanted))):
                self._promise(sequence, allowed := wanted)
            return allowed - before

        while picker.goes_on and (picked := sequence.length + 1) < end:
            if picked == allowed:
                allowed = min(end, allowed + REPLY_STRIDE)
                with self._scheduler.job() as job:
                    self._allow(job, reservation, sequence, allowed)
            stream = Stream(sequence, allowed - picked, more, picker, speculator, self._costs, prefilled.tally)
            self._batcher.add(stream)
            yield from stream.tokens()

    def tidy(self) -> None:
        """Makes room for the next request's snapshots. Call it after a reply; the last to end does the work."""
        if not self._batcher.has_replies_going:
            with self._scheduler.job():
                self.cache.spill_states(self._limits.cached_states // 2)

    def drop_branch(self, branch: Tokens, trunk: Tokens) -> None:
        """Frees the pages of a prompt that its conversation has left for another."""
        with self._scheduler.job():
            self.cache.drop_branch(branch, trunk)

    def forget(self) -> None:
        with self._scheduler.job():
            self.ahead.give_way()
            self.cache.clear()

    def _use(self, cache: PrefixCache, target: ModelFile) -> None:
        self.cache, blocks = cache, target.shape.blocks
        self.ahead = ReadAhead(
            self._decoder, blocks, self._limits.chunk, cache, self._scheduler, self._pages_for_idling, self.sight
        )

    def _warm_up(self) -> None:
        """Loads the kernels and sizes the scratch memory, so that no request waits for either."""
        tokens = np.zeros(max(1, min(self._limits.chunk + FEW_TOKENS // 4, self.context - 8)), np.int32)
        prefilled = self.prefill(tokens, [max(0, len(tokens) - FEW_TOKENS // 4)], 8, Cancellation())
        list(self.decode(prefilled, Sampling(temperature=0), 8, Cancellation()))
        count = min(self._limits.stepping.prompt_tokens, len(tokens))
        while count > 1:  # the products have a kernel for each size
            self.prefill(tokens[:count], [], 1, Cancellation())
            count //= 2

    def _speculator(self, prefilled: Prefilled, cancellation: Cancellation) -> Speculator | None:
        if model := self._draft_model:
            return DraftModelSpeculator(model, prefilled.prompt, model.scheduler is self._scheduler, cancellation)
        if self._decoder.predicts:
            return PredictionBlock(self._decoder, prefilled.sequence)
        if self._limits.speculator == "lookup":
            return Lookup([text for text in (prefilled.raw_prompt, prefilled.prompt) if text is not None])
        return None

    @contextmanager
    def _reading(self, tokens: Tokens, may_wait: bool, cancellation: Cancellation) -> Iterator[None]:
        """Waits for earlier requests that are reading the same long prefix, to start from their snapshot."""
        self._being_read[own := threading.Event()] = tokens
        try:
            for ended, other in self._being_read.copy().items() if may_wait else ():
                if ended is own:
                    break
                shared = shared_length(other, tokens)
                while shared >= self.cache.restorable(tokens) + SHORT_TOKENS and not ended.wait(POLL_SECONDS):
                    cancellation.check()
            yield
        finally:
            del self._being_read[own]
            own.set()

    def _start(self, job: Job, reservation: Reservation | None, prompt: Tokens, final: int) -> _Prefill:
        """From the snapshot that has most of the prompt, if there is one."""
        whole = self.cache.whole_prompt(prompt)
        origin, cached = (whole, len(prompt)) if whole else self._restore(job, prompt[:final])
        if origin is None:
            return _Prefill(job, reservation, prompt, self._decoder.new_sequence(), [], None)
        sequence = origin.sequence.prefix(cached)
        self.cache.use(origin)
        return _Prefill(job, reservation, prompt, sequence, origin.saved_pages_before(cached), origin.logits)

    def _restore(self, job: Job, tokens: Tokens) -> tuple[Snapshot | None, int]:
        while (on_disk := self.cache.longest_on_disk(tokens)) > self.cache.longest_in_memory(tokens)[1]:
            self._make_room(on_disk)
            if loaded := self.cache.read_saved(job, tokens[:on_disk], self._decoder.new_sequence()):
                return loaded, on_disk
        return self.cache.longest_in_memory(tokens)

    def _allow(self, job: Job, reservation: Reservation | None, sequence: _native.Sequence, length: int) -> None:
        """Waits until the sequence may grow that long. Meanwhile it may have to leave its pages to others."""

        def spill() -> None:
            with self._scheduler.job():
                sequence.spill(pages_too=True)
                self._allowed_lengths.pop(sequence, None)

        if reservation and not reservation.take(_pages(length)):
            with job.aside():
                reservation.wait_for(_pages(length), spill)
        self._promise(sequence, length)

    def _promise(self, sequence: _native.Sequence, length: int) -> None:
        """Frees the pages that the sequence needs in order to grow that long."""
        self._allowed_lengths[sequence] = length
        self._make_room(sequence.length * sequence.is_on_host)
        if sequence.is_on_host:
            sequence.bring_back()

    def _make_room(self, tokens: int) -> None:
        """For that many, and for all that the running requests are allowed to add."""
        if self._decoder.pages_in_use > self._pages_for_idling() - pages_for(tokens):
            self.ahead.give_way()
        self.cache.shrink_to(self._unpromised_pages() - pages_for(tokens))

    def _unpromised_pages(self) -> int:
        growth = (_pages(most - sequence.length) for sequence, most in self._allowed_lengths.items())
        return self._limits.pages - sum(growth)

    def _pages_for_idling(self) -> int:
        """None once the places are taken, for the plan has a recurrent state only for each of those."""
        return self._unpromised_pages() if len(self._allowed_lengths) < self._limits.parallel else -1

    def _extend(self, work: _Prefill, end: int, remembers: bool = True) -> None:
        """Remembers the result, or what was finished when the client left: it will probably try again."""
        sequence, begin = work.sequence, work.sequence.length
        with suppress(CancelledError):
            while (start := sequence.length) < end:
                work.job.cancellation.check()
                farthest = min(end, start + self._prefiller.most_tokens)
                self._read(work, stretch_end(work.images, work.prompt, start, farthest, end, self._limits.chunk))
        is_resumable = not sequence.is_on_host and sequence.length == outside_embeddings(work.prompt, sequence.length)
        if remembers and is_resumable and sequence.length > begin:
            self.cache.add(Snapshot(work.prompt[: sequence.length].copy(), sequence.fork(), None, work.saved_pages))
        if sequence.length < end:
            raise CancelledError

    def _read(self, work: _Prefill, end: int, logit_rows: int = 0) -> Logits:
        self._allow(work.job, work.reservation, work.sequence, end)
        job, tokens = work.job, work.prompt[work.sequence.length : end]
        if self.sight and (images := images_within(work.images, work.prompt, work.sequence.length, end)):
            with job.holding(self.sight):
                self.ahead.give_way()
                inserts = self.sight.inserts(job, images)
                return self._prefiller.read(job, work.sequence, tokens, logit_rows, inserts, self.sight.reads_at_once)
        if len(tokens) > SHORT_TOKENS or self._is_gpu:  # a CPU plans a short pass per place
            self.ahead.give_way(len(tokens))
        return self._prefiller.read(job, work.sequence, tokens, logit_rows)

    def _read_rest(self, work: _Prefill, boundaries: list[int], room: int) -> Logits:
        """Leaves a snapshot at the boundaries and at the end, and the sequence able to grow to `room` tokens."""
        prompt, sequence, final = work.prompt, work.sequence, boundaries[-1]
        is_new, most = work.logits is None, self._limits.stepping.prompt_tokens

        def reached(logits: Logits | None) -> None:
            if is_new:
                saved_pages = work.saved_pages if logits is None else []
                self.cache.add(Snapshot(prompt[: sequence.length].copy(), sequence.fork(), logits, saved_pages))
            if logits is not None:
                self.cache.keep_warm(prompt[:boundary] for boundary in boundaries)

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
        self._allow(work.job, work.reservation, sequence, room)
        if logits is not None:
            reached(logits)
            return logits
        ending = Ending(sequence, prompt[-left:], max(0, final - sequence.length), reached)
        self._batcher.add(ending)
        self._scheduler.release(work.job)  # it stays open, which keeps idle work out
        return ending.logits()


def _pages(tokens: int) -> int:
    return pages_for(tokens) + SPARE_PAGES
