"""Strict selection: the best segments that a budget holds."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pflash.compression.selection.candidates import Candidates, Choice, walk
from pflash.compression.selection.scores import Scores
from pflash.compression.selection.segments import Segmenter
from pflash.compression.strategies import strategies
from pflash.prompt.pins import Mask, with_pins


class Selector:
    def __init__(self, segmenter: Segmenter, scores: Scores, pinned: Mask) -> None:
        self.segmenter, self.scores, self.pinned = segmenter, scores, with_pins(pinned, scores.pins)
        self.candidates = Candidates.of(segmenter, scores.mass, self.pinned)
        self.settings = segmenter.settings
        chooser = strategies(self.settings).chooser
        self._choose = (
            chooser(self) if chooser else partial(self.walk, self.candidates.scores, self.candidates.mandatory)
        )

    def choose(self, budget: int) -> Choice:
        """Pins are kept even if they alone exceed the budget."""
        return self._choose(max(budget, self.candidates.mandatory_tokens))

    def walk(self, scores: NDArray[np.float64], mandatory: Mask, budget: int) -> Choice:
        lengths = self.candidates.lengths
        selected, reason = walk(lengths, scores, mandatory, budget, self.settings, self.candidates.uneven)
        return Choice(np.repeat(selected, lengths), selected, reason)


@dataclass(frozen=True)
class Decision:
    selector: Selector
    choice: Choice
    budget: int
    keep_ratio: float
