"""Scored segments, and the walk that takes the best of them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pflash import _native
from pflash.compression.selection.scores import Mass
from pflash.compression.selection.segments import Cuts, Segmenter
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.prompt.pins import Mask


def walk(
    tokens: ArrayLike,
    scores: ArrayLike,
    mandatory: Mask,
    budget: int,
    settings: Settings,
    skip_misfits: bool,
    gap_tokens: int = 0,
) -> tuple[Mask, str]:
    """Per segment whether it is kept, and why the walk ended."""
    top_p = settings.top_p if settings.mode == "top_p" else 0
    top_k = min(settings.top_k or 0, len(mandatory)) if settings.mode == "top_k" else 0
    kept, end = _native.walk_budget(tokens, scores, mandatory, budget, skip_misfits, gap_tokens, top_p, top_k)
    if end == _native.WalkEnd.MANDATORY_EXCEEDS_BUDGET:
        raise CompressionError("selection_failed", f"the pinned tokens exceed a budget of {budget}")
    return np.isin(np.arange(len(mandatory)), kept), end.name.lower()


@dataclass(frozen=True)
class Candidates:
    cuts: Cuts
    scores: NDArray[np.float64]
    mandatory: Mask
    uneven: bool  # if lengths differ, one that does not fit says nothing about the next
    by_density: bool

    @classmethod
    def of(cls, segmenter: Segmenter, mass: Mass, pinned: Mask) -> "Candidates":
        settings, cuts, uneven = segmenter.settings, segmenter.cuts(pinned), segmenter.kind != "fixed"
        by_density = settings.segment_score == "density" or (settings.segment_score == "auto" and uneven)
        by_density |= settings.scorer_in_use == "legacy"
        scores = np.add.reduceat(mass, cuts[:-1]) / (np.diff(cuts) if by_density else 1)
        return cls(cuts, scores, np.logical_or.reduceat(pinned, cuts[:-1]), uneven, by_density)

    @property
    def lengths(self) -> Cuts:
        return np.diff(self.cuts)

    @property
    def mandatory_tokens(self) -> int:
        return int(self.lengths[self.mandatory].sum())

    def spread(self, kept: Mask, first_token_mass: float) -> float:
        """How many segments the scores are effectively shared among, per optional segment kept. The first token soaks
        up attention, so it counts as a segment of its own."""
        scores, first = self.scores, int(self.cuts[1])
        if first > 1:
            rest = scores[0] * (first if self.by_density else 1) - first_token_mass
            scores = np.concatenate([[first_token_mass, rest / (first - 1 if self.by_density else 1)], scores[1:]])
        shares = scores[scores > 0] / scores[scores > 0].sum()
        return float(np.exp(-(shares * np.log(shares)).sum())) / max(1, int((kept & ~self.mandatory).sum()))


@dataclass(frozen=True)
class Choice:
    kept: Mask  # per token
    selected: Mask  # per candidate; under fold, the anchors and the mandatory ones
    stop_reason: str
    details: dict[str, Any] = field(default_factory=dict)  # for the trace
