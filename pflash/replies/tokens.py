"""Turns generated tokens into text for the parser, and tells it which tags were tokens of their own."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass

from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.prompt.tags import CALL
from pflash.replies.grammar import ReplyShape
from pflash.replies.parser import Piece, ReplyParser
from pflash.replies.schemas import Schema


@dataclass(frozen=True)
class Outset:
    """What is known of a reply before its first token."""

    tokenizer: Tokenizer
    dialect: Dialect
    shape: ReplyShape
    tools: Mapping[str, Schema]  # those that may be called
    opens_thinking: bool = False  # the prompt ended inside the reasoning
    begun: str = ""  # the client's own beginning of the text


class TokenParser(ReplyParser):
    def __init__(self, outset: Outset) -> None:
        self._tokenizer, dialect = outset.tokenizer, outset.dialect
        self._tags = {self._tokenizer.reserved[tag]: tag for tag in dialect.tags if tag in self._tokenizer.reserved}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.characters = 0
        # Our own note on tools spells its tags out, and the model may follow it.
        reserved = [tag for tag in self._tags.values() if tag != CALL or dialect.shows_tools]
        is_formatted, is_strict = outset.shape.is_formatted, bool(outset.shape.strict)
        super().__init__(dialect, outset.tools, outset.opens_thinking, reserved, is_formatted, outset.begun, is_strict)

    def add(self, token: int) -> list[Piece]:
        tag = self._tags.get(token)  # some files call them control tokens, which have no bytes
        return self._decoded(tag.encode() if tag else self._tokenizer.token_bytes(token), is_reserved=bool(tag))

    def finish(self, truncated: bool) -> list[Piece]:
        return self._decoded(b"", is_last=True) + super().finish(truncated)

    def _decoded(self, data: bytes, is_last: bool = False, is_reserved: bool = False) -> list[Piece]:
        text = self._decoder.decode(data, is_last)
        self.characters += len(text)
        return self.feed(text, is_reserved)
