"""What the engine asks of every way of guessing. An instance serves one reply."""

from typing import Protocol

from pflash import _native

NEUTRAL_EVIDENCE = 3


class Speculator(Protocol):
    def add(self, token: int) -> int:
        """Takes the reply's next token. Returns the evidence for guessing now, as `Pace` counts it."""

    def guess(self, count: int) -> list[int]:
        """Up to `count` tokens that may follow. The caller has the target's device."""


class PredictionBlock:
    """The target's own multi-token prediction."""

    def __init__(self, decoder: _native.Decoder, sequence: _native.Sequence) -> None:
        self._decoder, self._sequence, self._last = decoder, sequence, 0

    def add(self, token: int) -> int:
        self._last = token
        return NEUTRAL_EVIDENCE

    def guess(self, count: int) -> list[int]:
        return self._decoder.predict(self._sequence, self._last, count)
