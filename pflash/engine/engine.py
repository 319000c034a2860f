"""Prefill and decode on the target. Each request calls it from a thread of its own."""

import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.admission import Admission
from pflash.engine.batcher import Batcher
from pflash.engine.prefilling import FEW_TOKENS, SHORT_TOKENS, Prefiller
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.sampling import Sampler, Sampling
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.snapshot import Snapshot
from pflash.engine.speculation.draft_model import DraftModel, Drafts
from pflash.engine.speculation.lookup import Lookup
from pflash.engine.speculation.pace import Costs
from pflash.engine.speculation.speculator import PredictionBlock, Speculator
from pflash.engine.stream import Logits, Stream, Tally
from pflash.models.fp8 import Fp8
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens, shared_length
from pflash.planning.plan import SPARE_PAGES, Plan, pages_for
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk
from pflash.runtime.fair_lock import POLL_SECONDS

_LEAST_SNAPSHOT_GAP = 128  # tokens; a cut costs one more pass over the weights


@dataclass(frozen=True)
class Prefilled:
    prompt: Tokens
    sequence: _native.Sequence
    logits: Logits  # of the reply's first token
    cached_tokens: int
    tally: Tally
    raw_prompt: Tokens | None = None  # if compression left something out


class Engine:
    def __init__(
        self,
        target: ModelFile,
        device: Device,
        plan: Plan,
        settings: Settings,
        disk: Disk | None = None,
        draft: DraftModel | None = None,
    ) -> None:
        self._device, self._plan, self._draft, choices = device, plan, draft, plan.choices
        fp8 = Fp8.of(settings)
        self._decoder = load_decoder(
            target, device.backend, kv=choices.kv, predicts=choices.speculator == "mtp", fp8=fp8
        )
        self._prefiller = Prefiller(self._decoder, target.shape.blocks, device)
        self._batcher, self._admission = Batcher(self._decoder, device.lock), Admission(plan.pages)
        self._costs = Costs()
        self._final_lengths = weakref.WeakKeyDictionary[_native.Sequence, int]()  # of the running requests
        self._being_read: dict[object, Tokens] = {}
        self.cache = PrefixCache(self._decoder)
        if device.is_gpu:
            self._warm_up()

        saved = None
        if disk and settings.cache_slots:
            layout = "/".join(dict.fromkeys(choices.kv)) + ("+mtp" if self._decoder.predicts else "") + fp8.mark
            saved = SavedSnapshots(disk, f"{target.file.identity} {layout}", device, settings.disk_least_tokens)
        max_bytes = plan.cache_bytes if settings.cache_mib is None else settings.cache_mib << 20 or sys.maxsize
        self.cache = PrefixCache(self._decoder, settings.cache_slots, max_bytes, choices.cached_states, saved)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """The caller holds the device's lock. If the weights cannot come back now, the next pass tries again."""
        self._decoder.park()
        try:
            yield
        finally:
            self._decoder.unpark()

    def admitted(self, tokens: int, cancellation: Cancellation) -> AbstractContextManager[None]:
        """Waits until a prompt and reply of that many tokens are sure to fit."""
        return self._admission.reserved(pages_for(tokens) + SPARE_PAGES, cancellation)

    def prefill(
        self, prompt: Tokens, boundaries: Sequence[int], reply_tokens: int, cancellation: Cancellation
    ) -> Prefilled:
        """`boundaries` are where later prompts may part from this one, ascending; the last opens the reply."""
        final = min(boundaries[-1] if boundaries else len(prompt), len(prompt) - 1)
        with self._reading(prompt[:final], cancellation):
            with self._device.lock:
                whole = self.cache.whole_prompt(prompt)
                origin, cached = (whole, len(prompt)) if whole else self._restore(prompt[:final])
                sequence = origin.sequence.prefix(cached) if origin else self._decoder.new_sequence()
                saved_pages = origin.saved_pages_before(cached) if origin else []
                logits = whole.logits if whole else None
                if origin:
                    self.cache.use(origin)
                del origin, whole  # or they would hold their memory after leaving the cache
                self._final_lengths[sequence] = len(prompt) + reply_tokens
                self._make_room(0)

            def remember() -> None:
                with self._device.lock:
                    self.cache.add(Snapshot(prompt[: sequence.length].copy(), sequence.fork(), None, saved_pages))

            for boundary in boundaries[:-1]:
                if sequence.length + _LEAST_SNAPSHOT_GAP <= boundary < final:
                    self._extend(sequence, prompt[sequence.length : boundary], cancellation, remember)
            if sequence.length < final:
                self._extend(sequence, prompt[sequence.length : final], cancellation, remember)

        if logits is None:
            # The cut is made with the cache off too, so that the cache never changes which kernels a token meets.
            logits = self._read_ending(sequence, prompt[final:], cancellation)
        with self._device.lock:
            if cached < len(prompt):
                self.cache.add(Snapshot(prompt.copy(), sequence.fork(), logits))
            for boundary in (*boundaries[:-1], final):
                self.cache.keep_warm(prompt[:boundary])
        return Prefilled(prompt, sequence, logits, cached, Tally())

    def decode(
        self,
        prefilled: Prefilled,
        sampling: Sampling,
        max_tokens: int,
        cancellation: Cancellation,
        steer: Callable[[Logits], Logits] = lambda logits: logits,
        accept: Callable[[int], bool] = lambda token: True,
    ) -> Generator[int, None, None]:
        """For each token, `steer` is called and then `accept`, which says whether the reply goes on. Both may run on
        the decode thread, ahead of the reader. Every token is drawn from the target's own logits, in order, so neither
        guesses nor other streams can change the reply."""
        sampler = Sampler(sampling)

        def pick(logits: Logits) -> tuple[int, bool]:
            cancellation.check()
            return (token := sampler.pick(steer(logits))), accept(token)

        token, goes_on = pick(prefilled.logits)
        yield token
        if goes_on and max_tokens > 1:
            speculator = self._speculator(prefilled, cancellation)
            stream = Stream(
                self._decoder, prefilled.sequence, token, max_tokens - 1, pick, speculator, self._costs, prefilled.tally
            )
            self._batcher.add(stream)
            yield from stream.tokens()

    def tidy(self) -> None:
        """Makes room for the next request's snapshots. Call it after a reply; the last to end does the work."""
        if self._batcher.has_replies_going:
            return
        with self._device.lock:
            self.cache.spill_states(self._plan.choices.cached_states // 2)

    def _warm_up(self) -> None:
        """Loads the kernels and sizes the scratch memory, so that no request waits for either."""
        tokens = np.zeros(max(1, min(self._plan.choices.chunk + FEW_TOKENS // 4, self._plan.context - 8)), np.int32)
        prefilled = self.prefill(tokens, [max(0, len(tokens) - FEW_TOKENS // 4)], 8, Cancellation())
        list(self.decode(prefilled, Sampling(temperature=0), 8, Cancellation()))

    def _speculator(self, prefilled: Prefilled, cancellation: Cancellation) -> Speculator | None:
        if self._draft:
            return Drafts(self._draft, prefilled.prompt, cancellation)
        if self._decoder.predicts:
            return PredictionBlock(self._decoder, prefilled.sequence)
        if self._plan.choices.speculator == "lookup":
            return Lookup([text for text in (prefilled.raw_prompt, prefilled.prompt) if text is not None])
        return None

    @contextmanager
    def _reading(self, tokens: Tokens, cancellation: Cancellation) -> Iterator[None]:
        """Waits for earlier requests that are reading the same long prefix, to start from their snapshot."""
        with self._device.lock:
            earlier = {key: shared_length(other, tokens) for key, other in self._being_read.copy().items()}
            self._being_read[own := object()] = tokens
        try:
            for key, shared in earlier.items():
                while key in self._being_read and shared >= self.cache.restorable(tokens) + SHORT_TOKENS:
                    cancellation.check()
                    time.sleep(POLL_SECONDS)
            yield
        finally:
            del self._being_read[own]

    def _make_room(self, tokens: int) -> None:
        """For that many, and for all that the running requests may still add."""
        growth = (pages_for(final - sequence.length) + SPARE_PAGES for sequence, final in self._final_lengths.items())
        self.cache.shrink_to(self._plan.pages - pages_for(tokens) - sum(growth))

    def _restore(self, tokens: Tokens) -> tuple[Snapshot | None, int]:
        while (on_disk := self.cache.longest_on_disk(tokens)) > self.cache.longest_in_memory(tokens)[1]:
            self._make_room(on_disk)
            if loaded := self.cache.load(tokens[:on_disk]):
                return loaded, on_disk
        return self.cache.longest_in_memory(tokens)

    def _extend(
        self, sequence: _native.Sequence, tokens: Tokens, cancellation: Cancellation, remember: Callable[[], None]
    ) -> None:
        """Remembers the result, or what was finished when the client left: it will probably try again."""
        chunk = self._plan.choices.chunk
        for start in range(0, len(tokens), chunk):
            if cancellation.is_set():
                if start:
                    remember()
                raise CancelledError
            self._prefiller.read(sequence, tokens[start : start + chunk])
        remember()

    def _read_ending(self, sequence: _native.Sequence, tokens: Tokens, cancellation: Cancellation) -> Logits:
        if len(tokens) > FEW_TOKENS:
            last = (len(tokens) - 1) // self._plan.choices.chunk * self._plan.choices.chunk
            self._extend(sequence, tokens[:last], cancellation, lambda: None)
            logits = self._prefiller.read(sequence, tokens[last:], logit_rows=1)
        else:
            with self._device.lock:
                self._decoder.unpark()
                logits = _native.Pass(self._decoder, [_native.Feed(sequence, tokens, 1)], _native.Phase.DECODE).finish()
        row: Logits = logits[0].copy()  # the decoder wants its buffer back
        return row
