"""A view says which bytes of each message are served. The served chat, and its tokens, are derived from it.

Views are saved as JSON with these field names, so a change here needs a new format version and a migration.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pflash.compression.views.layout import LayoutKind
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Span


@dataclass(frozen=True)
class Excerpt:
    """Bytes of a message's text."""

    message: int
    begin: int
    end: int
    unescape: bool = False  # they are part of a JSON string, and are served as plain text


Piece = Excerpt | str  # a string is a note that the server inserts
Pieces = tuple[Piece, ...]


@dataclass(frozen=True)
class Region:
    """A message of which something was left out, cut into the units that can be recalled."""

    message: int
    layout: LayoutKind
    cuts: tuple[int, ...]  # bytes, from 0 to the text's length
    held: tuple[bool, ...]  # per unit: whether the target has been shown it
    cap: int  # the tokens that one question may recall

    def holding(self, units: Iterable[int]) -> "Region":
        added = set(units)
        return replace(self, held=tuple(held or unit in added for unit, held in enumerate(self.held)))

    @property
    def omitted(self) -> list[int]:
        return [unit for unit, held in enumerate(self.held) if not held]

    def runs(self, units: Iterable[int]) -> list[Span]:
        """The bytes of those units, with neighbours joined."""
        chosen = set(units)
        begins = sorted(self.cuts[unit] for unit in chosen if unit - 1 not in chosen)
        ends = sorted(self.cuts[unit + 1] for unit in chosen if unit + 1 not in chosen)
        return [Span(*pair) for pair in zip(begins, ends, strict=True)]


@dataclass(frozen=True)
class Paste:
    """The latest long user message, which a front end may move to a later one."""

    message: int
    history_key: str  # of the messages before it
    text: str


@dataclass(frozen=True)
class View:
    shortened: dict[int, Pieces] = field(default_factory=dict)  # by message; one that is not listed is whole
    recalled: dict[int, Pieces] = field(default_factory=dict)  # by the message that carries the block
    regions: tuple[Region, ...] = ()
    turn_ends: tuple[int, ...] = ()  # how many messages each request so far had
    lineage: str = ""
    paste: Paste | None = None

    @property
    def length(self) -> int:
        return self.turn_ends[-1] if self.turn_ends else 0

    def plus(self, other: "View") -> "View":
        """With another view's changes to other messages."""
        regions = sorted((*self.regions, *other.regions), key=lambda region: region.message)
        return replace(self, shortened=self.shortened | other.shortened, regions=tuple(regions))

    def pieces(self, chat: Chat, message: int) -> list[tuple[Piece, bool]]:
        """In served order, each with whether it is recalled. A recall leads a question, and follows a tool result."""
        whole = (Excerpt(message, 0, len(chat.messages[message].data)),)
        own = [(piece, False) for piece in self.shortened.get(message, whole)]
        block = [(piece, True) for piece in self.recalled.get(message, ())]
        return block + own if chat.messages[message].role == "user" else own + block

    def apply(self, chat: Chat) -> Chat:
        messages = list(chat.messages)
        for index in self.shortened.keys() | self.recalled.keys():
            text = b"".join(text_of(piece, chat) for piece, _ in self.pieces(chat, index))
            messages[index] = messages[index].with_text(text.decode())
        return replace(chat, messages=tuple(messages))


def text_of(piece: Piece, chat: Chat) -> bytes:
    if isinstance(piece, str):
        return piece.encode()
    text = chat.messages[piece.message].data[piece.begin : piece.end]
    return str(json.loads(b'"' + text + b'"')).encode(errors="replace") if piece.unescape else text
