"""What a drafter pass hands to selection. A trace records it, so that selection can be replayed without a model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pflash.prompt.prompt import Span

Mass = NDArray[np.float64]  # per drafter token; sums to 1


@dataclass(frozen=True)
class SegmentRules:
    threshold: float
    shortest: int
    longest: int
    line_aligned: bool


@dataclass(frozen=True)
class Boundaries:
    """Per token, the segment probe's probability that a unit starts there, and that a part of one does."""

    starts: NDArray[np.float32]
    splits: NDArray[np.float32]
    rules: SegmentRules


@dataclass(frozen=True)
class Scores:
    mass: Mass
    reused_tokens: int = 0  # that an earlier request had read
    second_mass: Mass | None = None  # the legacy scorer's, under split
    boundaries: Boundaries | None = None
    pins: tuple[Span, ...] = ()  # that the request probe adds
    is_vague: bool = False  # stage 2 asks for a wider budget
    details: dict[str, Any] = field(default_factory=dict)  # for the trace
    forward_ms: float | None = None  # the drafter's own pass, if that was timed apart
    evidence: tuple[Span, ...] = ()  # tokens: the few segments that are probably needed, the likeliest first
    leads: tuple[Span, ...] = ()  # tokens: sentences that are worth keeping even without the rest of their segments
    wanted_share: float = 0  # of the material; the weaker the evidence, the more
    needed_part: float = 1  # of the keep ratio; the stronger the evidence, the less
    mentions: tuple[Span, ...] = ()  # tokens: the segments that have the question's words as fully as any
    runners_up: tuple[Span, ...] = ()  # tokens: the next best sentences and segments, in case the evidence is wrong
    nearness: NDArray[np.float32] | None = None  # per token: the cosine between its sentence and the question
    is_confident: bool | None = None  # whether anything stands out; None from a scorer that cannot tell
