"""Selects in drafter tokens until the result is short enough in target tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pflash.errors import CompressionError
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Prompt, Span
from pflash.selection.candidates import Candidates

_ATTEMPTS = 8


@dataclass(frozen=True)
class Served:
    chat: Chat
    prompt: Prompt


def fit_under_ceiling(
    candidates: Candidates, budget: int, ceiling: int, assemble: Callable[[list[Span]], Served]
) -> Served:
    """The result exceeds `ceiling` only if it holds nothing but the mandatory segments."""
    floor = candidates.mandatory_tokens
    for _ in range(_ATTEMPTS):
        kept = candidates.select(max(budget, floor))
        served = assemble(kept)
        kept_tokens = sum(span.size for span in kept)
        if len(served.prompt) <= ceiling or kept_tokens == floor:
            return served
        # Measured from what was kept, not from the budget, so that every attempt drops something.
        budget = min(kept_tokens - 1, math.floor(kept_tokens * (ceiling - 1) / len(served.prompt)))
    raise CompressionError("ceiling_exceeded", f"the kept text stayed above {ceiling} target tokens")
