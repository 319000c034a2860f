"""From generated tokens to events: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from luce_server.exchange import Call, Event, Finished, Logprob, Request, new_id
from pflash.models.tokenizer import Tokenizer
from pflash.replies.parser import Piece, ReplyParser
from pflash.replies.steering import Logits, Steering
from pflash.replies.stops import Stops


class LocalReply:
    def __init__(
        self, request: Request, tokenizer: Tokenizer, parser: ReplyParser, steering: Steering, limit: int
    ) -> None:
        self.tokens, self.has_ended = 0, False
        self._request, self._tokenizer, self._parser, self._steering = request, tokenizer, parser, steering
        self._limit, self._stops = limit, Stops(request.stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = self._calls = 0
        self._logits = np.zeros(0, np.float32)

    def steer(self, logits: Logits) -> Logits:
        self._logits = logits
        return self._steering.steer(logits)

    def add(self, token: int) -> Iterator[Event]:
        request = self._request
        self.tokens += 1
        if self.tokens == 1:
            yield Piece("text", "")
        if request.logprobs is not None:
            yield self._logprob(token, request.logprobs)
        self._steering.accept(token)
        self.has_ended = token in self._tokenizer.stop_tokens and not request.ignore_eos
        is_last = self.has_ended or self.tokens == self._limit
        text = self._decoder.decode(b"" if self.has_ended else self._tokenizer.token_bytes(token), is_last)
        self._characters += len(text)
        pieces = self._parser.feed(text)
        if self._parser.finished_calls and not request.shape.parallel:
            self.has_ended = True
        elif is_last:
            pieces += self._parser.finish(truncated=not self.has_ended)
        yield from self._passed_on(pieces, is_last)

    def finished(self, prompt_tokens: int, timings: dict[str, Any]) -> Finished:
        finished = Finished(
            "stop" if self.has_ended else "length",
            prompt_tokens,
            self.tokens,
            timings,
            self._stops.found,
            self._steering.reasoning_tokens,
            self._steering.was_cut,
        )
        return replace(finished, reason="tool_calls") if self.has_ended and self._calls else finished

    def _passed_on(self, pieces: list[Piece], is_last: bool) -> Iterator[Event]:
        """Stop strings apply to the text alone."""
        for piece in pieces:
            is_text = piece.kind == "text"
            if text := self._stops.add(piece.text if is_text else "", final=not is_text):
                yield Piece("text", text)
            if self._stops.found or (piece.kind == "call" and self._calls and not self._request.shape.parallel):
                self.has_ended = True
                return
            if not is_text:
                self._calls += piece.kind == "call"
                yield Call("call", piece.text, new_id("call_")) if piece.kind == "call" else piece
        if is_last and (text := self._stops.add("", final=True)):
            yield Piece("text", text)

    def _logprob(self, token: int, count: int) -> Logprob:
        """Of the model's own distribution, before any sampling."""
        shifted = self._logits.astype(np.float64) - self._logits.max()
        values = shifted - np.log(np.exp(shifted).sum())
        best = sorted(np.argpartition(-values, count)[:count].tolist(), key=lambda other: -values[other])
        alternatives = {self._spelled(other): float(values[other]) for other in best}
        return Logprob(self._characters, self._spelled(token), float(values[token]), alternatives)

    def _spelled(self, token: int) -> str:
        data, names = self._tokenizer.token_bytes(token), self._tokenizer.vocabulary.tokens
        try:
            return data.decode() or (names[token] if token < len(names) else f"<{token}>")
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
