"""A rendered conversation, tokenised."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pflash.models.tokenizer import UNBOUNDED, Bounds, Offsets, Tokenizer, Tokens
from pflash.prompt.images import MARK_BYTES, Image, PlacedImage


class Span(NamedTuple):
    """Half-open, in bytes or in tokens."""

    begin: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.begin


@dataclass(frozen=True)
class MessageSpan:
    """Where a message's text stands in the prompt. Whitespace around it, and reasoning before it, are left outside."""

    message: int
    role: str
    content: Span  # bytes of the prompt
    message_offset: int  # the byte of the message's text at which `content` begins


@dataclass(frozen=True)
class Rendering:
    text: bytes
    reserved: tuple[Span, ...]  # the reserved-token strings that are meant as tokens
    spans: tuple[MessageSpan, ...]  # a message that is empty, or that the template rewrote, has none
    starts: tuple[int, ...] = ()  # the bytes at which the template opens a turn; the last opens the reply
    images: tuple[PlacedImage, ...] = ()  # by the bytes of their marks


@dataclass(frozen=True)
class Prompt:
    rendering: Rendering
    tokens: Tokens
    offsets: Offsets  # an image's first token starts at its mark, and the others inside it
    images: tuple[PlacedImage, ...] = ()  # by their first tokens

    @classmethod
    def encode(cls, rendering: Rendering, tokenizer: Tokenizer, bounds: Bounds = UNBOUNDED) -> "Prompt":
        """For the target."""
        return (
            _with_images(rendering, tokenizer, bounds)
            if rendering.images
            else cls.of_text(rendering, tokenizer, bounds)
        )

    @classmethod
    def of_text(cls, rendering: Rendering, tokenizer: Tokenizer, bounds: Bounds = UNBOUNDED) -> "Prompt":
        """An image's mark is read as plain text. So is a reserved string that a drafter's tokenizer lacks."""
        return cls(rendering, *_encoded(rendering.text, rendering.reserved, tokenizer, bounds))

    @classmethod
    def of_tokens(cls, tokens: Sequence[int], tokenizer: Tokenizer, parts_at: int = 0) -> "Prompt":
        """Later prompts are likely to part from it at token `parts_at`. A stray byte is shown as a question mark."""
        spelled = [tokenizer.spelling(token) for token in tokens]
        offsets = np.cumsum([0, *map(len, spelled)], dtype=np.int64)
        text = b"".join(spelled).decode(errors="surrogateescape").encode(errors="replace")
        starts = (int(offsets[parts_at]),) if parts_at else ()
        return cls(Rendering(text, (), (), starts), np.array(tokens, np.int32), offsets)

    def __len__(self) -> int:
        return len(self.tokens)

    def token_span(self, byte_span: Span) -> Span:
        """The tokens that overlap some bytes."""
        begin = int(np.searchsorted(self.offsets, byte_span.begin, "right")) - 1
        return Span(max(begin, 0), int(np.searchsorted(self.offsets, byte_span.end, "left")))

    @cached_property
    def spans(self) -> dict[int, MessageSpan]:
        """By message."""
        return {span.message: span for span in self.rendering.spans}

    def text_spans(self, byte_span: Span) -> list[Span]:
        """The tokens that overlap some bytes, around those of the images there."""
        first, last = (bisect_left(self.rendering.images, byte, key=lambda it: it.at) for byte in byte_span)
        marks = (self.token_span(Span(at, at + MARK_BYTES)) for at, _ in self.rendering.images[first:last])
        whole = self.token_span(byte_span)
        edges = [whole.begin, *(edge for mark in marks for edge in mark), whole.end]
        return [Span(begin, max(begin, end)) for begin, end in zip(edges[::2], edges[1::2], strict=True)]

    def text_tokens(self, byte_span: Span) -> int:
        return sum(span.size for span in self.text_spans(byte_span))

    def positions(self, message: int, cuts: Sequence[int] | Offsets) -> Offsets:
        """From bytes of a message to tokens. A token belongs to the unit that it starts in."""
        if (span := self.spans.get(message)) is None:
            return np.zeros(len(cuts), np.int64)
        places = np.clip(np.add(cuts, span.content.begin - span.message_offset), *span.content)
        return np.searchsorted(self.offsets, places)

    def boundaries(self) -> list[int]:
        """The tokens at which later prompts are likely to part from this one: after the system prompt, around the
        latest user message (which is edited, and after which templates drop reasoning), and before the reply."""
        starts = self.rendering.starts
        spoken = [span for span in self.rendering.spans if span.role not in ("system", "developer")]
        chosen = [bisect_right(starts, span.content.begin) - 1 for span in spoken[:1]]
        for span in [span for span in spoken if span.role == "user"][-1:]:
            chosen += [bisect_right(starts, span.content.begin) - 1, bisect_left(starts, span.content.end)]
        places = {starts[index] for index in (*chosen, len(starts) - 1) if 0 <= index < len(starts)}
        return [self.token_span(Span(place, place)).begin for place in sorted(places)]

    def occurrences(self, text: str) -> list[Span]:
        """The tokens of each place where a message has the text."""
        pattern = re.compile(re.escape(text.encode()))
        matches = (
            match for span in self.rendering.spans for match in pattern.finditer(self.rendering.text, *span.content)
        )
        return [self.token_span(Span(*match.span())) for match in matches]

    def byte_span(self, token_span: Span) -> Span:
        return Span(int(self.offsets[token_span.begin]), int(self.offsets[token_span.end]))

    def text_of(self, byte_span: Span) -> bytes:
        return self.rendering.text[byte_span.begin : byte_span.end]


def _encoded(text: bytes, reserved: Sequence[Span], tokenizer: Tokenizer, bounds: Bounds) -> tuple[Tokens, Offsets]:
    bounds.check(len(reserved))
    parts: list[str | int] = []
    position = 0
    for begin, end in reserved:
        token = tokenizer.reserved.get(text[begin:end].decode())
        if token is not None:
            parts += [text[position:begin].decode(), token]
            position = end
    return tokenizer.encode_parts([*parts, text[position:].decode()], False, bounds)


def _with_images(rendering: Rendering, tokenizer: Tokenizer, bounds: Bounds) -> Prompt:
    """The white space around an image may merge with the text's. So the text is encoded with that, and with the
    image's first token, in place of each mark. Then the other tokens go in, and the offsets go back to the marks."""
    openings = {span.content.begin for span in rendering.spans}
    text, position, reserved = bytearray(), 0, list[Span]()
    settings: list[tuple[int, Image, Span, int]] = []  # the mark, the image, what is in its place, and its token's byte
    places: list[Span | PlacedImage] = [*rendering.reserved, *rendering.images]
    for place in sorted(places, key=lambda place: place[0]):
        text += rendering.text[position : place[0]]
        if isinstance(place, Span):
            reserved.append(Span(len(text), len(text) + place.size))
            position = place.begin
            continue
        spacing, position = place.image.spacing, place.at + MARK_BYTES
        if place.at in openings and text.endswith(gap := spacing.opening_gap.encode()):
            del text[len(text) - len(gap) :]
        begin, first = len(text), tokenizer.spelling(int(place.image.tokens[0]))
        text += spacing.before.encode()
        reserved.append(Span(len(text), len(text) + len(first)))
        text += first + spacing.after.encode()
        settings.append((*place, Span(begin, len(text)), reserved[-1].begin))
    tokens, offsets = _encoded(bytes(text + rendering.text[position:]), reserved, tokenizer, bounds)

    all_tokens, all_offsets, images = [], [], list[PlacedImage]()
    done = shift = added = 0
    for mark, image, setting, byte in settings:
        own, after = int(np.searchsorted(offsets, byte, "right")) - 1, int(np.searchsorted(offsets, setting.end))
        images.append(PlacedImage(own + added, image))
        all_tokens += [tokens[done:own], image.tokens, tokens[own + 1 : after]]
        before = np.where(offsets[done : own + 1] < setting.begin, offsets[done : own + 1] + shift, mark)
        all_offsets += [before, np.full(len(image.tokens) + after - own - 2, mark + 1)]
        done, shift, added = after, mark + MARK_BYTES - setting.end, added + len(image.tokens) - 1
    tokens, offsets = (
        np.concatenate([*all_tokens, tokens[done:]]),
        np.concatenate([*all_offsets, offsets[done:] + shift]),
    )
    return Prompt(rendering, tokens, offsets, tuple(images))
