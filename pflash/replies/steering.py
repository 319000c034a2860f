"""All that must happen between two tokens: a budget ends the reasoning, and a grammar shapes what follows it."""

import numpy as np
from numpy.typing import NDArray

from pflash.replies.constraint import Constraint
from pflash.replies.tokens import Outset, TokenParser


class Steering:
    """It runs ahead of whoever reads the reply, so it follows the tokens by itself, and only for as long as it must."""

    def __init__(
        self,
        outset: Outset,
        constraint: Constraint | None,
        thinking_budget: int,
        may_open_thinking: bool,
        forbids_calls: bool,
        ignores_stop_tokens: bool = False,
    ) -> None:
        tokenizer, reserved = outset.tokenizer, outset.tokenizer.reserved
        self.reasoning_tokens, self.was_cut = 0, False
        self._parser, self._budget = TokenParser(outset), thinking_budget
        self._for_calls = constraint if constraint and constraint.is_for_calls else None
        self._constraint, self._call_place = None if self._for_calls else constraint, -1
        self._judged: tuple[int, bool] = (0, True)  # how many doubtful calls, and whether they all fit
        tags, call = outset.dialect.thinking_tags, outset.dialect.call_tags.opening
        self._opening = reserved.get(tags.opening) if may_open_thinking else None
        self._label: list[int] = tokenizer.encode(tags.label)[0].tolist()
        closing, _ = tokenizer.encode_parts(["\n", reserved.get(tags.closing, tags.closing)], continues=True)
        self._closing: list[int] = closing.tolist()
        self._is_closing = False
        # A client's own grammar has no place for the blank line after the reasoning.
        self._gap: list[int] = tokenizer.encode(tags.gap)[0].tolist() if outset.shape.pattern else []
        self._forced: list[int] = []
        self._never = [reserved[call]] if forbids_calls and call in reserved else []
        self._stops = sorted(tokenizer.stop_tokens)
        self._endings = () if ignores_stop_tokens else tokenizer.stop_tokens

    def allowed(self, vocabulary: int) -> NDArray[np.bool_] | None:
        """The tokens that may come next; None for all."""
        is_thinking = self._parser.is_thinking
        if is_thinking and not (self._is_closing or self._forced) and self.reasoning_tokens >= self._budget:
            self.was_cut, self._is_closing, self._forced = True, True, self._closing.copy()
        may_end = self._doubtful_calls_fit()
        if may_end and not (self._forced or self._constraint or self._never):
            return None

        allowed = np.full(vocabulary, not self._forced)
        if self._forced:
            allowed[self._forced[0]] = True
        elif self._constraint and not is_thinking:
            allowed = self._constraint.allowed()
            if self._opening is not None:
                allowed[self._opening] = True
        elif self._constraint or not may_end:
            allowed[self._stops] = False  # the reply that was asked for is still to come
        allowed[self._never] = False
        return allowed

    def accept(self, token: int) -> bool:
        """Whether the reply goes on."""
        parser, was_thinking = self._parser, self._parser.is_thinking
        if was_thinking or token == self._opening:
            self.reasoning_tokens += 1
        elif self._constraint and not self._forced:
            self._constraint.accept(token)
        self._forced = self._label.copy() if token == self._opening else self._forced[1:]
        self._opening = None
        if self._for_calls or parser.may_think_again or not parser.is_past_reasoning:
            parser.add(token)
        if was_thinking and not parser.is_thinking:
            self._is_closing, self._forced = False, self._gap.copy()
        if self._for_calls:
            self._follow_calls(self._for_calls)
        return token not in self._endings

    def _follow_calls(self, for_calls: Constraint) -> None:
        if begun := self._parser.call_begun_after(self._call_place):
            self._call_place = begun[0]
            if self._constraint is None and for_calls.fits(begun[1], restart=True):
                self._constraint = for_calls
        if self._constraint and self._constraint.is_satisfied:
            self._constraint = None

    def _doubtful_calls_fit(self) -> bool:
        """A call in an open quote is free, since it may be an example. If the reply ended, it would be a real one."""
        calls = self._parser.doubtful_calls
        if not (self._for_calls and calls):
            self._judged = (0, True)
        elif self._judged[0] != len(calls):
            self._judged = (len(calls), self._judged[1] and self._for_calls.fits(calls[-1]))
        return self._judged[1]
