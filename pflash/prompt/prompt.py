"""A rendered conversation, tokenised."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pflash.models.tokenizer import Offsets, Tokenizer, Tokens


class Span(NamedTuple):
    """Half-open, in bytes or in tokens."""

    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


@dataclass(frozen=True)
class Turn:
    """Where a message's text stands in the prompt. Whitespace around it, and reasoning before it, are left outside."""

    message: int
    role: str
    content: Span  # bytes of the prompt
    message_offset: int  # the byte of the message's text at which `content` begins


@dataclass(frozen=True)
class Rendering:
    text: bytes
    reserved: tuple[Span, ...]  # the reserved-token strings that are meant as tokens
    turns: tuple[Turn, ...]  # a message that is empty, or that the template rewrote, has none


@dataclass(frozen=True)
class Prompt:
    rendering: Rendering
    tokens: Tokens
    offsets: Offsets

    @classmethod
    def encode(cls, rendering: Rendering, tokenizer: Tokenizer) -> "Prompt":
        """A reserved string that this tokenizer lacks, as a drafter's may, is read as plain text."""
        parts: list[str | int] = []
        position = 0
        for begin, end in rendering.reserved:
            token = tokenizer.reserved.get(rendering.text[begin:end].decode())
            if token is not None:
                parts += [rendering.text[position:begin].decode(), token]
                position = end
        return cls(rendering, *tokenizer.encode_parts([*parts, rendering.text[position:].decode()]))

    def __len__(self) -> int:
        return len(self.tokens)

    def token_span(self, byte_span: Span) -> Span:
        """The tokens that overlap some bytes."""
        begin = int(np.searchsorted(self.offsets, byte_span.begin, "right")) - 1
        return Span(max(begin, 0), int(np.searchsorted(self.offsets, byte_span.end, "left")))

    def byte_span(self, token_span: Span) -> Span:
        return Span(int(self.offsets[token_span.begin]), int(self.offsets[token_span.end]))

    def text_of(self, byte_span: Span) -> bytes:
        return self.rendering.text[byte_span.begin : byte_span.end]
