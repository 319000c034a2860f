"""Which parts of a message can be paged, and where their lines are. Positions are bytes of the message."""

import json
import re
from bisect import bisect_left, bisect_right
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pflash.compression.views.lazy import lazy
from pflash.compression.views.line_numbers import Printed, printed_numbers
from pflash.prompt.pins import source_bodies
from pflash.prompt.prompt import Span

LayoutKind = Literal["plain", "sources", "one_string", "strings"]  # only views saved by 0.1.0 have one_string
Positions = NDArray[np.int64]

_JSON_STRING = re.compile(rb'"([^"\\]*(?:\\.[^"\\]*)*)"(\s*:)?')
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")
_ESCAPED_BREAKS = (rb"\n", rb"\u000a", rb"\u000A")
_PAGE_LABEL = re.compile(rb"\[Page (\d{1,6})\](?=\r?\n|\\n)")  # as the text of an attached PDF has them
_BACKSLASH = "\\"
_LONG_STRING, _NEAR = 256, 160  # bytes


class Layout:
    def __init__(self, text: bytes, kind: LayoutKind = "plain") -> None:
        self.text, self.kind = text, kind
        self.escaped = kind in ("one_string", "strings")
        self.bodies = _bodies(text, kind)
        lines = np.concatenate([np.zeros((0, 2), np.int64), *map(self._lines_in, self.bodies)])
        self.line_starts: Positions = lines[:, 0].copy()
        self.line_ends: Positions = lines[:, 1].copy()
        self._starts: list[int] = self.line_starts.tolist()  # single lookups are far quicker in a list

    def __reduce__(self) -> tuple[type["Layout"], tuple[bytes, LayoutKind]]:
        return Layout, (self.text, self.kind)

    @classmethod
    def best(cls, role: str, text: bytes) -> "Layout":
        if role == "system":
            return cls(text, "sources")
        is_mostly_strings = _is_json(text) and 2 * sum(body.size for body in _bodies(text, "strings")) >= len(text)
        return cls(text, "strings" if is_mostly_strings else "plain")

    def line_at(self, positions: Positions) -> Positions:
        return np.maximum(np.searchsorted(self.line_starts, positions, "right") - 1, 0)

    def lines_of(self, span: Span) -> range:
        return range(max(bisect_right(self._starts, span.begin) - 1, 0), max(bisect_left(self._starts, span.end), 1))

    def is_in_body(self, positions: Positions) -> NDArray[np.bool_]:
        return np.searchsorted(np.ravel(self.bodies), positions, "right") % 2 == 1  # type: ignore[no-any-return]

    def safe_cut(self, position: int) -> int:
        """The start of the character, or of the escape, that holds a byte."""
        while position < len(self.text) and self.text[position] & 0xC0 == 0x80:
            position -= 1
        if self.escaped and (index := int(np.searchsorted(self._escapes, position, "right"))) % 2:
            return int(self._escapes[index - 1])
        return position

    def rounded(self, span: Span) -> Span:
        """To whole lines, unless that adds a lot."""
        lines = self.lines_of(span)
        begin, first_end = self.line_starts[lines[0]], self.line_ends[lines[0]]
        end = min(self.line_ends[lines[-1]] + (2 if self.escaped else 1), len(self.text))
        if span.begin >= first_end or span.begin - begin > _NEAR:
            begin = span.begin
        if span.end > end or end - span.end > _NEAR or (self.escaped and not self.starts_line(end)):
            end = span.end
        return Span(self.safe_cut(int(begin)), self.safe_cut(int(end)))

    def inserted(self, note: str) -> str:
        return json.dumps(note, ensure_ascii=False)[1:-1] if self.escaped else note

    def starts_line(self, position: int) -> bool:
        return bisect_left(self._starts, position) < bisect_right(self._starts, position)

    def lines(self) -> list[bytes]:
        """As plain text, without CR and without the numbers of a listing."""
        starts = self.line_starts if self._printed and self._printed.paths else self.content_starts
        lines = [self.text[start:end] for start, end in zip(starts.tolist(), self.line_ends.tolist(), strict=True)]
        if self.escaped:
            lines = [line.encode(errors="replace") for line in json.loads(b'["' + b'","'.join(lines) + b'"]')]
        return [line.replace(b"\r", b"") for line in lines]

    @lazy
    def numbers(self) -> Positions:
        """Per line: the number that the tool printed, or -1 if it gave this line none. Else its place in its body."""
        if self._printed:
            return self._printed.numbers
        firsts = np.searchsorted(self.line_starts, [body.begin for body in self.bodies])
        places = np.arange(len(self.line_starts))
        return places - firsts[np.searchsorted(firsts, places, "right") - 1] + 1

    @lazy
    def content_starts(self) -> Positions:
        """Per line: the byte after the printed number."""
        return self._printed.content_starts if self._printed else self.line_starts

    @property
    def is_bare(self) -> bool:
        """It numbers neither its lines nor its pages."""
        return not (self._printed or self._pages[0])

    def describe(self, span: Span) -> str:
        """Such as "lines 3-9", and with the pages if the text has labels for them, since those may be left out too."""
        places, numbers = self._pages
        first, last = (bisect_right(places, position) - 1 for position in (span.begin, span.end - 1))
        pages = dict.fromkeys(numbers[index] for index in (max(first, 0), last) if last >= 0)
        return self._lines(span) + f" (page{'s' * (len(pages) > 1)} {'-'.join(pages)})" * bool(pages)

    def _lines(self, span: Span) -> str:
        """Where the numbers start anew in between, as with another file, it counts the lines."""
        lines = self.lines_of(span)
        numbered, restarts = self._numbering
        begin, end = bisect_left(numbered, lines.start), bisect_left(numbered, lines.stop)
        if begin == end:
            return f"{len(lines)} lines"
        first, last, paths = numbered[begin], numbered[end - 1], self._printed.paths if self._printed else ()
        if paths and paths[first] and paths[last]:
            return f"{len(lines)} lines ({self._place(first)} to {self._place(last)})"
        if bisect_right(restarts, first) < bisect_right(restarts, last):
            return f"{len(lines)} lines"
        if len(lines) > 1:
            return f"lines {self.numbers[first]}-{self.numbers[last]}"
        is_whole = span.begin == self.line_starts[lines[0]] and span.end >= self.line_ends[lines[0]]
        return f"{'' if is_whole else 'part of '}line {self.numbers[first]}"

    @lazy
    def longest_descriptions(self) -> tuple[str, ...]:
        number = max(len(self.line_starts), int(self.numbers.max(initial=0)))
        page = max(self._pages[1], key=len, default="")
        pages = f" (pages {page}-{page})" * bool(page)
        if path := max(filter(None, self._printed.paths if self._printed else ()), key=len, default=None):
            place = f"{path.decode(errors='replace')}:{number}"
            return (f"{number} lines ({place} to {place}){pages}",)
        return f"lines {number}-{number}{pages}", f"part of line {number}{pages}"

    @lazy
    def _pages(self) -> tuple[list[int], list[str]]:
        """Where each label stands, and its number."""
        labels = list(_PAGE_LABEL.finditer(self.text))
        return [label.start() for label in labels], [label[1].decode() for label in labels]

    @lazy
    def _numbering(self) -> tuple[list[int], list[int]]:
        """The lines that have a number, and those of them at which the numbers start anew."""
        numbered = np.flatnonzero(self.numbers >= 0)
        return numbered.tolist(), numbered[1:][np.diff(self.numbers[numbered]) <= 0].tolist()

    def _place(self, line: int) -> str:
        assert self._printed
        path = (self._printed.paths[line] or b"").decode(errors="replace")
        return f"{path.replace(2 * _BACKSLASH, _BACKSLASH) if self.escaped else path}:{self.numbers[line]}"

    @lazy
    def _printed(self) -> Printed | None:
        return printed_numbers(self.text, self._starts, self.line_ends.tolist())

    @lazy
    def _escapes(self) -> Positions:
        """Begin, end, begin, end..."""
        return np.array([match.span() for body in self.bodies for match in _ESCAPE.finditer(self.text, *body)]).ravel()

    def _lines_in(self, body: Span) -> Positions:
        """Rows of start and end. A final separator adds no line."""
        if self.escaped:
            found = [it.span() for it in _ESCAPE.finditer(self.text, *body) if it[0] in _ESCAPED_BREAKS]
            breaks = np.array(found, np.int64)
        else:
            newlines = np.flatnonzero(np.frombuffer(self.text, np.uint8, body.size, body.begin) == ord("\n"))
            breaks = np.add.outer(body.begin + newlines, [0, 1])
        lines: Positions = np.concatenate([[body.begin], breaks.ravel(), [body.end]]).astype(np.int64).reshape(-1, 2)
        return lines[lines[:, 0] < body.end]


def _bodies(text: bytes, kind: LayoutKind) -> list[Span]:
    if kind == "plain":
        return [Span(0, len(text))]
    if kind == "sources":
        return source_bodies(text)
    values = [Span(*match.span(1)) for match in _JSON_STRING.finditer(text) if match[1] and not match[2]]
    if kind == "strings":
        return [value for value in values if value.size >= _LONG_STRING]
    return sorted(values, key=lambda value: -_ESCAPE.findall(text, *value).count(rb"\n"))[:1]


def _is_json(text: bytes) -> bool:
    try:
        return isinstance(json.loads(text.decode()), dict | list | str)
    except (ValueError, RecursionError):
        return False
