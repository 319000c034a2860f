"""Strict selection: the one place where its strategy is chosen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pflash.compression.selection.candidates import Candidates, Choice, walk
from pflash.compression.selection.fold import Folder
from pflash.compression.selection.scores import Scores
from pflash.compression.selection.segments import Segmenter
from pflash.prompt.pins import Mask, with_pins


class Selector:
    def __init__(self, segmenter: Segmenter, scores: Scores, pinned: Mask) -> None:
        self.segmenter, self.scores, self.pinned = segmenter, scores, with_pins(pinned, scores.pins)
        self.candidates = Candidates.of(segmenter, scores.mass, self.pinned)
        self._settings = segmenter.settings

    def choose(self, budget: int) -> Choice:
        """Pins are kept even if they alone exceed the budget."""
        candidates = self.candidates
        budget = max(budget, candidates.mandatory_tokens)
        if self._settings.strategy == "fold":
            return self._folder.choose(budget)
        if self.scores.second_mass is None:
            selected, reason = self._walk(candidates.scores, candidates.mandatory, budget)
            return Choice(np.repeat(selected, candidates.lengths), selected, reason)

        heads_share = max(int(budget * self._settings.split), candidates.mandatory_tokens)
        by_head, _ = self._walk(candidates.scores, candidates.mandatory, heads_share)
        means = np.add.reduceat(self.scores.second_mass, candidates.cuts[:-1]) / candidates.lengths
        selected, reason = self._walk(means, by_head, budget)
        return Choice(np.repeat(selected, candidates.lengths), selected, reason, {"other_chunk_scores": means.tolist()})

    def _walk(self, scores: NDArray[np.float64], mandatory: Mask, budget: int) -> tuple[Mask, str]:
        return walk(self.candidates.lengths, scores, mandatory, budget, self._settings, self.candidates.uneven)

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self.segmenter.prompt, self.candidates, self._settings)


@dataclass(frozen=True)
class Decision:
    selector: Selector
    choice: Choice
    budget: int
    keep_ratio: float
