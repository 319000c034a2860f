"""Prefill and decode on the target."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pflash import _native
from pflash.cancellation import Cancellation, CancelledError
from pflash.config.settings import Settings
from pflash.disk import Disk
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.sampling import Sampler, Sampling
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.snapshot import Snapshot
from pflash.errors import ModelError, SettingsError
from pflash.models.devices import Device
from pflash.models.loading import HALVES, KvTypes, load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens

log = logging.getLogger(__name__)

_FREE_MEMORY_FOR_KV = 0.75  # the rest is left for scoring and for scratch that grows later
_FREE_MEMORY_FOR_CACHE_ON_GPU, _FREE_MEMORY_FOR_CACHE_ON_CPU = 0.5, 0.25
_SNAPSHOTS_PER_REQUEST = 5
_LEAST_SNAPSHOT_GAP = 128  # tokens; a cut costs one more pass over the weights
_FEW_TOKENS = 16  # up to here the decode kernels beat expanding the weights for prefill


@dataclass(frozen=True)
class Prefilled:
    sequence: _native.Sequence
    logits: NDArray[np.float32]  # of the reply's first token
    cached_tokens: int


class Engine:
    def __init__(
        self, target: ModelFile, device: Device, chunk_tokens: int | None = None, kv: KvTypes = HALVES
    ) -> None:
        self._target, self._device, self._kv = target, device, kv
        self._trained_context = target.shape.context
        self._decoder = load_decoder(target, device.backend, kv=kv)
        self._chunk_tokens = chunk_tokens or device.chunk_tokens
        self._state_bytes = sys.maxsize  # the most that cached and running sequences may take together
        self.cache = PrefixCache(self._decoder)

    def warm_up(self) -> None:
        """On a GPU, loads the kernels and sizes the scratch memory, so that no request waits for either."""
        if self._device.is_gpu:
            tokens = np.zeros(min(self._chunk_tokens, self._trained_context), np.int32)
            prefilled = self.prefill(tokens, [max(0, len(tokens) - _FEW_TOKENS)], 3, Cancellation())
            list(self.decode(prefilled, Sampling(temperature=0), 3, Cancellation()))

    def usable_context(self, requested: int | None) -> int:
        """Call this once everything else is on the device."""
        available = self._device.backend.free_bytes
        per_token = max(1, self._decoder.kv_bytes_per_token)
        if requested is None:
            context = min(self._trained_context, int(available * _FREE_MEMORY_FOR_KV) // per_token // 256 * 256)
            if context == 0:
                raise ModelError(f"the model leaves no memory for a context on {self._device.backend.description}")
            return context
        if requested * per_token > available:
            raise SettingsError(
                f"--max-ctx {requested} needs {requested * per_token >> 20} MiB of KV cache, but only "
                f"{available >> 20} MiB are free; at most {available // per_token} tokens fit"
            )
        if requested > self._trained_context:
            log.warning(
                "--max-ctx %d is beyond the %d tokens that the model was trained for", requested, self._trained_context
            )
        return requested

    def start_caching(self, settings: Settings, context: int, disk: Disk | None) -> None:
        """Call this once everything else is on the device."""
        share = _FREE_MEMORY_FOR_CACHE_ON_GPU if self._device.is_gpu else _FREE_MEMORY_FOR_CACHE_ON_CPU
        self._state_bytes = max(
            self._bytes_for(context) + self._bytes_for(0), int(self._device.backend.free_bytes * share)
        )
        max_bytes = self._state_bytes
        if settings.cache_mib is not None:
            max_bytes = settings.cache_mib << 20 or sys.maxsize
        saved = None
        if disk and settings.cache_slots:
            saved = SavedSnapshots(
                disk,
                f"{self._target.file.identity} {'/'.join(dict.fromkeys(self._kv))}",
                self._device,
                settings.disk_least_tokens,
            )
        self.cache = PrefixCache(self._decoder, settings.cache_slots, max_bytes, saved)

    def prefill(
        self, prompt: Tokens, boundaries: Sequence[int], reply_tokens: int, cancellation: Cancellation
    ) -> Prefilled:
        """`boundaries` are where later prompts may part from this one, ascending; the last opens the reply."""
        final = min(boundaries[-1] if boundaries else len(prompt), len(prompt) - 1)
        whole = self.cache.whole_prompt(prompt)
        origin, cached = (whole, len(prompt)) if whole else self._restore(prompt[:final])
        sequence = origin.sequence.prefix(cached) if origin else self._decoder.new_sequence()
        saved_pages = origin.saved_pages_before(cached) if origin else []
        if origin:
            self.cache.use(origin)
        self.cache.shrink_to(self._state_bytes - self._bytes_for(len(prompt) + reply_tokens - cached))

        def remember() -> None:
            self.cache.add(Snapshot(prompt[: sequence.length].copy(), sequence.fork(), None, saved_pages))

        for boundary in boundaries[:-1]:
            if sequence.length + _LEAST_SNAPSHOT_GAP <= boundary < final:
                self._extend(sequence, prompt[sequence.length : boundary], cancellation, remember)
        if sequence.length < final:
            self._extend(sequence, prompt[sequence.length : final], cancellation, remember)

        logits = whole.logits if whole else None
        if logits is None:
            # The cut is made with the cache off too, so that the cache never changes which kernels a token meets.
            phase = _native.Phase.DECODE if len(prompt) - final <= _FEW_TOKENS else _native.Phase.PREFILL
            logits = self._forward(sequence, prompt[final:], phase, wants_logits=True)[0]
            self.cache.add(Snapshot(prompt.copy(), sequence.fork(), logits))
        for boundary in (*boundaries[:-1], final):
            self.cache.keep_warm(prompt[:boundary])
        return Prefilled(sequence, logits, cached)

    def decode(
        self,
        prefilled: Prefilled,
        sampling: Sampling,
        max_tokens: int,
        cancellation: Cancellation,
        steer: Callable[[NDArray[np.float32]], NDArray[np.float32]] = lambda logits: logits,
    ) -> Iterator[int]:
        """`steer` is called once per token, after the one before it was taken."""
        sampler, logits = Sampler(sampling), prefilled.logits
        for produced in range(1, max_tokens + 1):
            token = sampler.pick(steer(logits))
            yield token
            if produced < max_tokens:
                cancellation.check()
                logits = self._forward(prefilled.sequence, [token], _native.Phase.DECODE, wants_logits=True)[0]

    def _restore(self, tokens: Tokens) -> tuple[Snapshot | None, int]:
        origin, length = self.cache.longest_in_memory(tokens)
        while (on_disk := self.cache.longest_on_disk(tokens)) > length:
            self.cache.shrink_to(self._state_bytes - self._bytes_for(on_disk))
            if loaded := self.cache.load(tokens[:on_disk]):
                return loaded, on_disk
        return origin, length

    def _extend(
        self, sequence: _native.Sequence, tokens: Tokens, cancellation: Cancellation, remember: Callable[[], None]
    ) -> None:
        """Remembers the result, or what was finished when the client left: it will probably try again."""
        for start in range(0, len(tokens), self._chunk_tokens):
            if cancellation.is_set():
                if start:
                    remember()
                raise CancelledError
            self._forward(sequence, tokens[start : start + self._chunk_tokens], _native.Phase.PREFILL)
        remember()

    def _bytes_for(self, tokens: int) -> int:
        """With a page and a recurrent state to spare for each snapshot that one request can take."""
        spare = self._decoder.recurrent_bytes + _native.PAGE_TOKENS * self._decoder.kv_bytes_per_token
        return tokens * self._decoder.kv_bytes_per_token + _SNAPSHOTS_PER_REQUEST * spare

    def _forward(
        self, sequence: _native.Sequence, tokens: ArrayLike, phase: _native.Phase, wants_logits: bool = False
    ) -> NDArray[np.float32]:
        return _native.Pass(self._decoder, [_native.Feed(sequence, tokens, int(wants_logits))], phase).finish()
