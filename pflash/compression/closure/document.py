"""Messages as one plain text, without line numbers, page labels or JSON's escapes. Positions are its characters."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pflash import _native
from pflash.compression.views.layout import Layout, Positions
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Span

Characters = NDArray[np.uint32]

_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")
_BOXED = re.compile(r"(?m)^\*( .* )\*(?=\r?$)")  # a line in a frame of stars
_IS_SIGN = np.array([not re.match(r"[\sA-Za-z\d]", chr(code), re.ASCII) for code in range(129)])  # and all beyond
_PAGE_LABEL = re.compile(r"(?im)^(?P<gap>\n)?(?P<label>[-=[(< ]{1,20}page (?P<number>\d{1,6})[-=\])> ]{1,20}\n)")
_MAY_BE_PAGE_LABEL = [re.compile(rf"{word} \d+[-=\])> ]+\n") for word in ("age", "AGE")]  # apart, they are far quicker


class Needed(NamedTuple):
    text: int  # which of the layouts
    span: Span  # bytes of its text
    reason: str


class Page(NamedTuple):
    begin: int  # its label belongs to this character
    number: int


class Document:
    """Each body of a layout is a part, which ends with a blank line. No block or section runs into the next part."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self.owners = [index for index, layout in enumerate(layouts) for _ in layout.bodies]
        plain = [_plain(layout, body) for layout in layouts for body in layout.bodies] or [_plain_nothing()]
        parts, pages = zip(*map(_unpaged, plain), strict=True)
        self.characters = characters = np.concatenate([characters for characters, _ in parts])
        self.text = text = _text_of(characters)
        self._bytes = np.concatenate([offsets for _, offsets in parts])
        self.part_starts: list[int] = np.cumsum([0, *(len(offsets) for _, offsets in parts)]).tolist()
        self.pages = [
            Page(start + page.begin, page.number)
            for start, found in zip(self.part_starts, pages, strict=False)
            for page in found
        ]

        # Per line, where its text begins and ends without the space around it. They are equal for a blank line.
        starts, self.firsts, self.lasts, indents = _native.find_lines(characters)
        self.indents: list[int] = indents.tolist()  # -1 for a blank line
        self.starts: list[int] = starts.tolist()  # of the lines, and the end of the last
        lines = [text[first:last] for first, last in zip(self.firsts.tolist(), self.lasts.tolist(), strict=True)]
        self.line: Callable[[int], str] = lines.__getitem__
        self._sign_places = np.flatnonzero(_IS_SIGN.take(characters, mode="clip"))
        self._signs = characters[self._sign_places]

    def places_of(self, signs: Iterable[str]) -> Positions:
        """Where any of them begins, in order. None opens with white space, or with a letter or digit of ASCII.

        A pattern takes ten times as long to search the whole text, unless it opens with one fixed string.
        """
        found = []
        for sign in signs:
            places = self._sign_places[self._signs == ord(sign[0])]
            for ahead, character in enumerate(sign[1:], start=1):
                places = places[self.characters.take(places + ahead, mode="clip") == ord(character)]
            found.append(places)
        return np.sort(np.concatenate(found))

    def lines_at(self, places: ArrayLike) -> Mask:
        """Per line, whether one of those characters is in it. None lies in the space at its end."""
        return np.bincount(self.lasts.searchsorted(places), minlength=len(self.lasts)) > 0

    def openings(self, ahead: int = 0) -> Characters:
        """Per line, the first character after its indent, or one so far ahead of that."""
        return self.characters.take(self.firsts + ahead, mode="clip")

    def line_at(self, position: int) -> int:
        return bisect_right(self.starts, position) - 1

    def lines(self, first: int, end: int) -> Span:
        return Span(self.starts[first], self.starts[end])

    def part_at(self, position: int) -> int:
        return bisect_right(self.part_starts, position) - 1

    def part_around(self, position: int) -> Span:
        part = self.part_at(position)
        return Span(self.part_starts[part], self.part_starts[part + 1])

    def text_at(self, position: int) -> int:
        """Which of the layouts."""
        return self.owners[self.part_at(position)]

    def page_span(self, index: int) -> Span:
        begin = self.pages[index].begin
        return Span(
            begin, min([self.part_around(begin).end, *(page.begin for page in self.pages[index + 1 : index + 2])])
        )

    def page_label(self, position: int) -> Span | None:
        index = bisect_right(self.pages, position, key=lambda page: page.begin) - 1
        is_paged = index >= 0 and position < self.page_span(index).end
        return Span(self.pages[index].begin, self.pages[index].begin + 1) if is_paged else None

    def located(self, text: int, span: Span) -> list[Span]:
        """Bytes of a layout, as characters here."""
        first_part, bodies = bisect_right(self.owners, text - 1), self.layouts[text].bodies
        found = []
        for body in range(bisect_right(bodies, span.begin, key=lambda body: body.end), len(bodies)):
            if bodies[body].begin >= span.end:
                break
            base, end = self.part_starts[first_part + body : first_part + body + 2]
            offsets = self._bytes[base:end]
            begin = max(0, int(offsets.searchsorted(span.begin, "right")) - 1)
            found.append(Span(base + begin, base + int(offsets.searchsorted(min(span.end, bodies[body].end)))))
        return [span for span in found if span.size > 0]

    def needed(self, found: Iterable[tuple[Span, str]]) -> list[Needed]:
        """In bytes and in order, without overlaps. No span may leave its part."""
        needed, done = [], 0
        for span, reason in sorted(found, key=lambda item: (item[0].begin, -item[0].end)):
            begin, done = max(span.begin, done), max(span.end, done)
            if begin < span.end:
                part = self.part_at(begin)
                end = min(span.end, self.part_starts[part + 1] - 1)
                if (in_bytes := Span(int(self._bytes[begin]), int(self._bytes[end]))).size > 0:
                    needed.append(Needed(self.owners[part], in_bytes, reason))
        return needed


def characters_of(text: str) -> Characters:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def among(characters: Characters, wanted: str) -> Mask:
    return np.isin(characters, characters_of(wanted))


def _text_of(characters: Characters) -> str:
    return str(characters.data, "utf-32-le", "surrogatepass")


def _unpaged(part: tuple[Characters, Positions]) -> tuple[tuple[Characters, Positions], list[Page]]:
    """Without lines such as "[Page 2]", which would cut sections, lists and sentences short."""
    (characters, offsets), text = part, _text_of(part[0])
    if not any(pattern.search(text) for pattern in _MAY_BE_PAGE_LABEL):
        return part, []
    is_kept, offsets, pages, removed = np.ones(len(text), bool), offsets.copy(), [], 0
    for match in _PAGE_LABEL.finditer(text):
        begin, end = match.span(0 if text[match.end()].islower() else "label")
        is_kept[begin:end], offsets[end] = False, offsets[begin]
        pages.append(Page(begin - removed, int(match["number"])))
        removed += end - begin
    return (characters[is_kept], offsets[is_kept]), pages


def _plain_nothing() -> tuple[Characters, Positions]:
    return characters_of("\n\n"), np.zeros(2, np.int64)


def _plain(layout: Layout, body: Span) -> tuple[Characters, Positions]:
    """With each character's first byte. What is left out belongs to the character after it."""
    data = layout.text[body.begin : body.end] + b"\n\n"
    text, is_boxed = data.decode(), data.find(b" *\n", 0, -2) >= 0 or b" *\r" in data
    characters = characters_of(_BOXED.sub(r" \1 ", text) if is_boxed else text)
    offsets = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)
    offsets += body.begin
    offsets[-1] = body.end
    left_out = np.zeros(len(characters), np.int8)  # 1 where a run begins, and -1 where it ends
    if layout.escaped and (escapes := list(_ESCAPE.finditer(text))):
        characters, (begins, ends) = characters.copy(), np.array([escape.span() for escape in escapes]).T
        characters[ends - 1] = [ord(each) for each in json.loads('["' + '","'.join(e[0] for e in escapes) + '"]')]
        left_out[begins] += 1
        left_out[ends - 1] -= 1
    lines = np.arange(*np.searchsorted(layout.line_starts, body))
    numbered = lines[layout.content_starts[lines] > layout.line_starts[lines]]
    left_out[np.searchsorted(offsets, layout.line_starts[numbered])] += 1
    left_out[np.searchsorted(offsets, layout.content_starts[numbered])] -= 1
    if left_out.any() or b"\r" in data:
        kept = np.flatnonzero((np.cumsum(left_out, dtype=np.int8) == 0) & (characters != ord("\r")))
        characters, offsets = characters[kept], offsets[np.append(0, kept[:-1] + 1)]
        offsets[-2:] = body.end
    return characters, offsets
