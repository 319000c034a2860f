"""What the engine asks of every way of guessing. An instance serves one reply."""

from collections.abc import Mapping
from typing import Any, Protocol

from pflash import _native

NEUTRAL_EVIDENCE = 3


class Speculator(Protocol):
    most: int  # guesses at a time

    def add(self, token: int) -> int:
        """Takes the reply's next token. Returns the evidence for guessing now, as `Pace` counts it."""

    def guess_all(self, counts: Mapping[Any, int]) -> list[list[int]]:
        """For each of several speculators like this one, up to so many tokens that may follow. The caller has the
        target's device."""


class PredictionBlock:
    """The target's own multi-token prediction, or a DFlash draft that was loaded with it."""

    def __init__(self, decoder: _native.Decoder, sequence: _native.Sequence, most: int) -> None:
        self._decoder, self._sequence, self._last, self.most = decoder, sequence, 0, most

    def add(self, token: int) -> int:
        self._last = token
        return NEUTRAL_EVIDENCE

    def guess_all(self, counts: Mapping["PredictionBlock", int]) -> list[list[int]]:
        predicted = self._decoder.predict([(it._sequence, it._last) for it in counts], max(counts.values()))
        return [guesses[:count] for guesses, count in zip(predicted, counts.values(), strict=True)]
