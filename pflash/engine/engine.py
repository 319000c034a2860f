"""Prefill and decode on the target."""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pflash import _native
from pflash.cancellation import Cancellation
from pflash.engine.sampling import Sampler, Sampling
from pflash.errors import ModelError, SettingsError
from pflash.models.devices import Device
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens

log = logging.getLogger(__name__)

_FREE_MEMORY_FOR_KV = 0.75  # the rest is left for scoring and for scratch that grows later


class Engine:
    def __init__(self, target: ModelFile, device: Device, chunk_tokens: int | None = None) -> None:
        self._device = device
        self._trained_context = target.shape.context
        self._decoder = load_decoder(target, device.backend)
        self._chunk_tokens = chunk_tokens or device.chunk_tokens

    def warm_up(self) -> None:
        """On a GPU, loads the kernels and sizes the scratch memory, so that no request waits for either."""
        if self._device.is_gpu:
            tokens = np.zeros(min(self._chunk_tokens, self._trained_context), np.int32)
            for _ in self.generate(tokens, Sampling(temperature=0), 3, Cancellation()):
                pass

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

    def generate(
        self, prompt: Tokens, sampling: Sampling, max_tokens: int, cancellation: Cancellation
    ) -> Iterator[int]:
        sampler = Sampler(sampling)
        sequence = self._decoder.new_sequence()
        for start in range(0, len(prompt), self._chunk_tokens):
            cancellation.check()
            is_last = start + self._chunk_tokens >= len(prompt)
            logits = self._forward(sequence, prompt[start : start + self._chunk_tokens], _native.Phase.PREFILL, is_last)
        for produced in range(1, max_tokens + 1):
            token = sampler.pick(logits[0])
            yield token
            if produced < max_tokens:
                cancellation.check()
                logits = self._forward(sequence, [token], _native.Phase.DECODE, True)

    def _forward(
        self, sequence: _native.Sequence, tokens: ArrayLike, phase: _native.Phase, wants_logits: bool
    ) -> NDArray[np.float32]:
        return _native.Pass(self._decoder, [_native.Feed(sequence, tokens, int(wants_logits))], phase).finish()
