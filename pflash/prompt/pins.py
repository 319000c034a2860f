"""Which tokens may be dropped. Everything else is pinned: system text, tools, role markers and short turns."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pflash.prompt.prompt import Prompt, Span, Turn

Mask = NDArray[np.bool_]  # one flag per token


def droppable_turns(prompt: Prompt, skeleton_tokens: int) -> list[Turn]:
    return [
        turn
        for turn in prompt.rendering.turns
        if turn.role == "tool"
        or (turn.role in ("user", "assistant") and prompt.token_span(turn.content).size > skeleton_tokens)
    ]


def pinned_tokens(prompt: Prompt, droppable: Iterable[Turn], also_pinned: Iterable[Span] = ()) -> Mask:
    pinned = np.ones(len(prompt), np.bool_)
    for turn in droppable:
        begin, end = prompt.token_span(turn.content)
        pinned[begin:end] = False
    for begin, end in also_pinned:
        pinned[begin:end] = True
    return pinned
