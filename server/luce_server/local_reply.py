"""From generated tokens to events: whole characters, and no part of a stop string."""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from luce_server.exchange import Call, Event, Finished, Logprob, Request, Token, new_id
from pflash.config.settings import Settings
from pflash.engine.stream import Logits
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.replies.constraint import Constraint
from pflash.replies.parser import Piece
from pflash.replies.steering import Steering
from pflash.replies.stops import LineLimits, Stops
from pflash.replies.tokens import Outset, TokenParser


class LocalReply:
    """`steering` and `watch` are for the engine, which may be many tokens ahead of `add`."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        dialect: Dialect,
        settings: Settings,
        prompt: bytes,
        constraint: Constraint | None,
        limit: int,
    ) -> None:
        self.tokens, self.has_ended, self._calls = 0, False, 0
        self._request, self._tokenizer, self._limit, self._stops = request, tokenizer, limit, Stops(request.stops)
        self._lines = LineLimits(request.least_indent, request.last_line_seconds)
        # A control token adds no text in which a stop string could be found.
        self._last_tokens = tokenizer.stop_tokens | {
            tokenizer.reserved[it] for it in tokenizer.controls & {*request.stops}
        }
        is_plain = request.verbatim or request.continued is not None or not request.opens_reply
        dialect = replace(dialect, thinks=dialect.thinks and not is_plain)
        tags = dialect.thinking_tags
        opened = dialect.thinks and prompt[-64:].rstrip().endswith((tags.opening + tags.label).rstrip().encode())
        outset = Outset(tokenizer, dialect, request.shape, request.tools, opened, request.reply_start)
        self._parser = TokenParser(outset)

        budget, asked = request.thinking.most_tokens(settings), request.thinking.answer_tokens
        kept = min(settings.answer_tokens, limit // 2 if asked is None else asked)
        budget = min(sys.maxsize if budget is None else budget, limit - kept if kept else sys.maxsize)
        may_open = dialect.thinks and not opened and tags.closing.encode() not in prompt[-16:]
        forbids_calls = bool(request.chat.tools) and not request.tools
        self.steering = Steering(outset, constraint, budget, may_open, forbids_calls, request.ignore_eos)
        self._logits = deque[Logits]()
        self.watch = None if request.logprobs is None else self._logits.append

    def add(self, token: int) -> Iterator[Event]:
        request = self._request
        self.tokens += 1
        if self.tokens == 1:
            yield Piece("text", "")
        logprobs = [] if request.logprobs is None else _logprobs(token, self._logits.popleft(), request.logprobs)
        if request.reports_tokens:
            yield Token(token, logprobs)
        elif logprobs:
            alternatives = {self._spelled(other): value for other, value in logprobs[1:]}
            yield Logprob(self._parser.characters, self._spelled(token), logprobs[0][1], alternatives)
        self.has_ended = token in self._last_tokens and not request.ignore_eos
        is_last = self.has_ended or self.tokens == self._limit
        pieces = [] if self.has_ended else self._parser.add(token)
        if self._parser.finished_calls and not request.shape.parallel:
            self.has_ended = True
        elif is_last:
            pieces += self._parser.finish(truncated=not self.has_ended)
        yield from self._passed_on(pieces, is_last)

    def finished(self, prompt_tokens: int, timings: dict[str, Any]) -> Finished:
        finished = Finished(
            "stop" if self.has_ended and not self._lines.is_reached else "length",
            prompt_tokens,
            self.tokens,
            timings,
            self._stops.found,
            self.steering.reasoning_tokens,
            self.steering.was_cut,
        )
        return replace(finished, reason="tool_calls") if self.has_ended and self._calls else finished

    def _passed_on(self, pieces: list[Piece], is_last: bool) -> Iterator[Event]:
        """Stop strings apply to the text alone."""
        for piece in pieces:
            is_text = piece.kind == "text"
            if text := self._stops.add(
                self._lines.add(piece.text) if is_text else "", final=not is_text or self._lines.is_reached
            ):
                yield Piece("text", text)
            is_surplus = piece.kind == "call" and self._calls and not self._request.shape.parallel
            if self._stops.found or self._lines.is_reached or is_surplus:
                self.has_ended = True
                return
            if not is_text:
                self._calls += piece.kind == "call"
                yield Call("call", piece.text, new_id("call_")) if piece.kind == "call" else piece
        if is_last and (text := self._stops.add("", final=True)):
            yield Piece("text", text)

    def _spelled(self, token: int) -> str:
        data, names = self._tokenizer.token_bytes(token), self._tokenizer.vocabulary.tokens
        try:
            return data.decode() or (names[token] if token < len(names) else f"<{token}>")
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _logprobs(token: int, logits: Logits, count: int) -> list[tuple[int, float]]:
    """Of the token, and then of the likeliest. They are the model's own, before any sampling."""
    shifted = logits.astype(np.float64) - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    best = sorted(np.argpartition(-values, count)[:count].tolist(), key=lambda other: -values[other])
    return [(other, float(values[other])) for other in (token, *best)]
