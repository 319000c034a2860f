"""Scored segments, and the best of them that fit a budget."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt, Span
from pflash.selection.budget import cuts_follow_text, segment_tokens
from pflash.selection.segments import Cuts, grid_cuts, text_cuts


@dataclass(frozen=True)
class Candidates:
    cuts: Cuts
    scores: NDArray[np.float64]
    mandatory: Mask
    uneven: bool  # if lengths differ, one that does not fit says nothing about the next

    @classmethod
    def of(cls, prompt: Prompt, mass: NDArray[np.float64], pinned: Mask, settings: Settings) -> "Candidates":
        size = segment_tokens(settings, len(prompt))
        uneven = cuts_follow_text(settings)
        cuts = text_cuts(prompt, pinned, size) if uneven else grid_cuts(len(prompt), size)
        scores = np.add.reduceat(mass, cuts[:-1])
        if settings.segment_score == "density" or (settings.segment_score == "auto" and uneven):
            scores /= np.diff(cuts)
        return cls(cuts, scores, np.logical_or.reduceat(pinned, cuts[:-1]), uneven)

    @property
    def mandatory_tokens(self) -> int:
        return int(np.diff(self.cuts)[self.mandatory].sum())

    def select(self, budget: int) -> list[Span]:
        """The kept tokens in source order, with neighbours joined."""
        kept, end = _native.walk_budget(np.diff(self.cuts), self.scores, self.mandatory, budget, self.uneven)
        if end == _native.WalkEnd.MANDATORY_EXCEEDS_BUDGET:
            raise CompressionError(
                "selection_failed", f"{self.mandatory_tokens} pinned tokens exceed a budget of {budget}"
            )
        spans: list[Span] = []
        for index in kept:
            begin = spans.pop().begin if spans and spans[-1].end == self.cuts[index] else int(self.cuts[index])
            spans.append(Span(begin, int(self.cuts[index + 1])))
        return spans
