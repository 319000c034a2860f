"""Images in a chat. In a message's text each is one character, its mark, so no cut of the text can divide it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pflash.errors import RequestError
from pflash.models.tokenizer import Tokens
from pflash.models.vision.projector import Patches

MARK_BYTES = 4
MARKS = re.compile("[\U0010f000-\U0010fffd]")  # of private use

_ESCAPED_MARKS = re.compile(r"u([dD][bB][fF][c-fC-F])\\{1,8}u([dD][c-fC-F][0-9a-fA-F]{2})")  # also in JSON in JSON


@dataclass(frozen=True)
class Spacing:
    """The white space with which a model's template and processor set an image in its text."""

    before: str = ""
    after: str = ""
    opening_gap: str = ""  # stands before a message that opens with text, but not before one that opens with an image


@dataclass(frozen=True, eq=False)
class Image:
    tokens: Tokens  # where the model reads embeddings, they are negative, and together spell a hash of the content
    spacing: Spacing
    patches: Callable[[], Patches] | None = None  # may have to decode it again. A replay has none


class PlacedImage(NamedTuple):
    at: int  # a byte of a rendering, or a token of a prompt
    image: Image


def free_marks(client_text: str) -> Iterator[str]:
    """Those that it lacks, also as JSON's escapes, so that nothing a client wrote can pass for an image."""
    used = {match[0] for match in MARKS.finditer(client_text)}
    used |= {bytes.fromhex(match[1] + match[2]).decode("utf-16-be") for match in _ESCAPED_MARKS.finditer(client_text)}
    yield from (mark for mark in map(chr, range(0x10FFFD, 0x10EFFF, -1)) if mark not in used)
    raise RequestError("the request contains thousands of private-use characters, so it cannot have images too")


def outside_embeddings(tokens: Tokens, position: int) -> int:
    """Or where they begin. A part of their ids says too little about the image, and some models read them at once."""
    if not 0 < position < len(tokens) or tokens[position] >= 0:
        return position
    return position - int((tokens[position - 1 :: -1] >= 0).argmax())
