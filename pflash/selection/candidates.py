"""Scored segments, and the best of them that fit a budget."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt
from pflash.selection.budget import cuts_follow_text, segment_tokens
from pflash.selection.segments import Cuts, grid_cuts, text_cuts


def cut_prompt(prompt: Prompt, pinned: Mask, settings: Settings) -> Cuts:
    size = segment_tokens(settings, len(prompt))
    return text_cuts(prompt, pinned, size) if cuts_follow_text(settings) else grid_cuts(len(prompt), size)


@dataclass(frozen=True)
class Candidates:
    cuts: Cuts
    scores: NDArray[np.float64]
    mandatory: Mask
    uneven: bool  # if lengths differ, one that does not fit says nothing about the next
    by_density: bool

    @classmethod
    def of(cls, prompt: Prompt, mass: NDArray[np.float64], pinned: Mask, settings: Settings) -> "Candidates":
        uneven, cuts = cuts_follow_text(settings), cut_prompt(prompt, pinned, settings)
        scores = np.add.reduceat(mass, cuts[:-1])
        by_density = settings.segment_score == "density" or (settings.segment_score == "auto" and uneven)
        if by_density:
            scores /= np.diff(cuts)
        return cls(cuts, scores, np.logical_or.reduceat(pinned, cuts[:-1]), uneven, by_density)

    @property
    def mandatory_tokens(self) -> int:
        return int(np.diff(self.cuts)[self.mandatory].sum())

    def select(self, budget: int) -> Mask:
        """Per segment, whether it is kept."""
        kept, end = _native.walk_budget(np.diff(self.cuts), self.scores, self.mandatory, budget, self.uneven)
        if end == _native.WalkEnd.MANDATORY_EXCEEDS_BUDGET:
            raise CompressionError(
                "selection_failed", f"{self.mandatory_tokens} pinned tokens exceed a budget of {budget}"
            )
        return np.isin(np.arange(len(self.scores)), kept)

    def spread(self, kept: Mask, first_token_mass: float) -> float:
        """How many segments the scores are effectively shared among, per optional segment kept. The first token soaks
        up attention, so it counts as a segment of its own."""
        scores, first = self.scores, int(self.cuts[1])
        if first > 1:
            rest = scores[0] * (first if self.by_density else 1) - first_token_mass
            scores = np.concatenate([[first_token_mass, rest / (first - 1 if self.by_density else 1)], scores[1:]])
        shares = scores[scores > 0] / scores[scores > 0].sum()
        return float(np.exp(-(shares * np.log(shares)).sum())) / max(1, int((kept & ~self.mandatory).sum()))
