"""Prefill and decode on the target. Each request calls it from a thread of its own."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.batcher import Batcher
from pflash.engine.limits import FEW_TOKENS, MOST_GUESSES, REPLY_STRIDE, SHORT_TOKENS, Limits
from pflash.engine.prefilling import Prefiller
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.promises import Promises, with_spares
from pflash.engine.prompt_reader import PromptReader
from pflash.engine.read_ahead import ReadAhead
from pflash.engine.reservations import Reservation, Reservations
from pflash.engine.sampling import Sampler, Sampling
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.scheduler import Priority, Scheduler
from pflash.engine.sight import Sight
from pflash.engine.speculation.draft_model import DraftModel, DraftModelSpeculator
from pflash.engine.speculation.lookup import Lookup
from pflash.engine.speculation.pace import Costs
from pflash.engine.speculation.speculator import PredictionBlock, Speculator
from pflash.engine.stream import Guide, Logits, Picker, Stream, Tally
from pflash.models.block_draft import BlockDraftFile
from pflash.models.fp8 import Fp8
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens
from pflash.models.vision.projector import Projector
from pflash.prompt.images import PlacedImage
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device, default_chunk
from pflash.runtime.disk import Disk
from pflash.runtime.memory import host_bytes

_SPARE_STATES = 5  # a request leaves at most that many snapshots
_UNLIKE_BLOCKS = 6  # a model's first so many have every kind of layer


@dataclass(frozen=True)
class Prefilled:
    prompt: Tokens
    sequence: _native.Sequence
    logits: Logits  # of the reply's first token
    cached_tokens: int
    tally: Tally
    reservation: Reservation | None  # with one, it has pages for the reply's first stride only
    raw_prompt: Tokens | None = None  # if compression left something out


class Engine:
    def __init__(
        self,
        target: ModelFile,
        devices: Mapping[str, Device],
        scheduler: Scheduler,
        limits: Limits,
        settings: Settings,
        disk: Disk | None = None,
        draft: DraftModel | BlockDraftFile | None = None,
        projector: Projector | None = None,
    ) -> None:
        """Devices go by role."""
        device, where = devices["target"], limits.placement.on({role: it.backend for role, it in devices.items()})
        self._scheduler, self._limits, self._draft = scheduler, limits, draft
        block_draft, has_mtp = draft if isinstance(draft, BlockDraftFile) else None, limits.speculator == "mtp"
        self.context, self._is_gpu, fp8 = limits.context, device.is_gpu, Fp8.of(settings)
        self._decoder = load_decoder(target, where, kv=limits.kv, predicts=has_mtp, fp8=fp8, draft=block_draft)
        self._prefiller = Prefiller(self._decoder, device, limits.chunk)
        self.sight = Sight(projector, device) if projector else None
        self._batcher, self._costs = Batcher(self._decoder, scheduler, limits.stepping), Costs()
        self._reservations = Reservations(limits.pages, limits.parallel, limits.spilled_pages)
        self._tidying = threading.Lock()
        self._use(PrefixCache(self._decoder), target)
        if device.is_gpu:
            self._warm_up(target.shape.blocks)

        saved = None
        if disk and settings.cache_slots:
            # The prediction block's part of a recurrent state lies before the last stage's.
            mtp = "+mtp" + "".join(f"@{start}" for start in self._decoder.stage_ends[-2:-1])
            layout = "/".join(dict.fromkeys(limits.kv)) + mtp * has_mtp + fp8.mark
            layout += f"+{block_draft.file.identity}" if block_draft else ""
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
        at_once = with_spares(len(prompt) + REPLY_STRIDE) if new_tokens <= SHORT_TOKENS else 0
        return self._reservations.reserved(with_spares(len(prompt) + reply_tokens), at_once, new_tokens, cancellation)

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
        room = len(prompt) + (min(reply_tokens, REPLY_STRIDE) if reservation else reply_tokens)
        sequence, logits, cached = self._reader.read(prompt, boundaries, room, cancellation, reservation, images)
        return Prefilled(prompt, sequence, logits, cached, Tally(), reservation)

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
        speculator, allowed = (
            self._speculator(prefilled, cancellation),
            min(end, self._promises.allowed_length(sequence)),
        )

        def more() -> int:
            """The tokens of another stride, if their pages can be had now."""
            nonlocal allowed
            before, wanted = allowed, min(end, allowed + REPLY_STRIDE)
            if wanted > allowed and (not reservation or reservation.take(with_spares(wanted))):
                self._promises.promise(sequence, allowed := wanted)
            return allowed - before

        while picker.goes_on and (picked := sequence.length + 1) < end:
            if picked == allowed:
                allowed = min(end, allowed + REPLY_STRIDE)
                with self._scheduler.job() as job:
                    self._promises.allow(job, reservation, sequence, allowed)
            stream = Stream(sequence, allowed - picked, more, picker, speculator, self._costs, prefilled.tally)
            self._batcher.add(stream)
            yield from stream.tokens()

    def tidy(self) -> None:
        """Makes room for the next request's snapshots, once prompts have been read. Call it after a reply."""
        spare = min(_SPARE_STATES, -(-self._limits.cached_states // 2))
        if self.cache.lacks_room(spare) and self._tidying.acquire(blocking=False):
            try:
                with self._scheduler.job(Priority.LONG) as job:
                    job.tokens_left = self.context
                    self.cache.spill_states(job, spare)
            finally:
                self._tidying.release()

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
        self._promises = Promises(self._decoder, self._limits, self._scheduler, cache, lambda: self.ahead.give_way())
        self.ahead: ReadAhead = ReadAhead(
            self._decoder,
            blocks,
            self._limits.chunk,
            cache,
            self._scheduler,
            self._promises.pages_for_idling,
            self.sight,
        )
        workers = self._scheduler, self._prefiller, self._batcher, self._promises, cache, self.ahead, self.sight
        self._reader = PromptReader(self._decoder, self._is_gpu, self._limits, *workers)

    def _warm_up(self, blocks: int) -> None:
        """Loads the kernels and sizes the scratch memory, so that no request waits for either."""
        chunk = min(self._limits.chunk, default_chunk(True))
        if (largest := min(self._limits.chunk, self.context - 8)) > chunk:
            feed = _native.Feed(self._decoder.new_sequence(), np.zeros(largest, np.int32))
            _native.Pass(self._decoder, [feed], _native.Phase.PREFILL).run_until(min(blocks - 1, _UNLIKE_BLOCKS))
            del feed
        tokens = np.zeros(max(1, min(chunk + FEW_TOKENS // 4, self.context - 8)), np.int32)
        prefilled = self.prefill(tokens, [max(0, len(tokens) - FEW_TOKENS // 4)], 8, Cancellation())
        list(self.decode(prefilled, Sampling(temperature=0), 8, Cancellation()))
        count = min(self._limits.stepping.prompt_tokens, len(tokens))
        while count > 1:  # the products have a kernel for each size
            self.prefill(tokens[:count], [], 1, Cancellation())
            count //= 2

    def _speculator(self, prefilled: Prefilled, cancellation: Cancellation) -> Speculator | None:
        if isinstance(model := self._draft, DraftModel):
            return DraftModelSpeculator(model, prefilled.prompt, model.scheduler is self._scheduler, cancellation)
        if self._decoder.predicts:
            most = model.shape.block_rows - 1 if model else MOST_GUESSES
            return PredictionBlock(self._decoder, prefilled.sequence, most)
        if self._limits.speculator == "lookup":
            return Lookup([text for text in (prefilled.raw_prompt, prefilled.prompt) if text is not None])
        return None
