"""Reads tokens into a sequence while other requests use the device too."""

from numpy import float32
from numpy.typing import NDArray

from pflash import _native
from pflash.models.tokenizer import Tokens
from pflash.runtime.devices import Device
from pflash.runtime.fair_lock import FairLock

SHORT_TOKENS = 512  # longer passes take turns, because each holds a large residual
FEW_TOKENS = 16  # up to here the decode kernels beat expanding the weights for prefill


class Prefiller:
    def __init__(self, decoder: _native.Decoder, blocks: int, device: Device) -> None:
        self._decoder, self._blocks, self._lock, self._long_passes = decoder, blocks, device.lock, FairLock()
        self._unbroken_tokens = SHORT_TOKENS if device.is_gpu else 0  # a GPU is quick, and idles at each stop

    def read(self, sequence: _native.Sequence, tokens: Tokens, logit_rows: int = 0) -> NDArray[float32]:
        """One pass, which lets others in between its blocks."""
        with self._long_passes if len(tokens) > SHORT_TOKENS else FairLock(), self._lock:
            self._decoder.unpark()
            running = _native.Pass(self._decoder, [_native.Feed(sequence, tokens, logit_rows)], _native.Phase.PREFILL)
            for block in range(1, self._blocks) if len(tokens) > self._unbroken_tokens else ():
                running.run_until(block)
                self._lock.share()
                self._decoder.unpark()
            return running.finish()
