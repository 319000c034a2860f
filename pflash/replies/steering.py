"""Limits each next token: a budget ends the reasoning, and a grammar shapes what follows it."""

import numpy as np
from numpy.typing import NDArray

from pflash.models.tokenizer import Tokenizer
from pflash.replies.grammar import Constraint
from pflash.replies.parser import CALL, END_THINK, THINK, ReplyParser

Logits = NDArray[np.float32]


class Steering:
    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        constraint: Constraint | None,
        thinking_budget: int,
        may_open_thinking: bool,
        forbids_calls: bool,
    ) -> None:
        self.reasoning_tokens, self.was_cut = 0, False
        self._parser, self._constraint, self._budget = parser, constraint, thinking_budget
        reserved = tokenizer.reserved
        self._opening = reserved.get(THINK) if may_open_thinking else None
        closing, _ = tokenizer.encode_parts(["\n", reserved.get(END_THINK, END_THINK)], continues=True)
        self._closing: list[int] = closing.tolist()
        self._forced: list[int] = []
        self._never = [reserved[CALL]] if forbids_calls and CALL in reserved else []
        self._stops = sorted(tokenizer.stop_tokens)

    def steer(self, logits: Logits) -> Logits:
        """The logits may be a cached snapshot's, so they are never changed in place."""
        is_thinking = self._parser.is_thinking
        if is_thinking and not self.was_cut and self.reasoning_tokens >= self._budget:
            self.was_cut, self._forced = True, self._closing.copy()
        if not (self._forced or self._constraint or self._never):
            return logits

        allowed = np.full(len(logits), not self._forced)
        if self._forced:
            allowed[self._forced.pop(0)] = True
        elif self._constraint and is_thinking:
            allowed[self._stops] = False  # the reply that was asked for is still to come
        elif self._constraint:
            allowed = self._constraint.allowed()
            if self._opening is not None:
                allowed[self._opening] = True
        allowed[self._never] = False
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        """Call this before the parser sees the token."""
        if self._parser.is_thinking or token == self._opening:
            self.reasoning_tokens += 1
        elif self._constraint:
            self._constraint.accept(token)
        self._opening = None
