"""Which parts of a message can be paged, and where their lines are. Positions are bytes of the message."""

import json
import re
from bisect import bisect_left, bisect_right
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pflash.compression.views.lazy import lazy
from pflash.prompt.pins import source_bodies
from pflash.prompt.prompt import Span

LayoutKind = Literal["plain", "sources", "one_string", "strings"]  # only views saved by 0.1.0 have one_string
Positions = NDArray[np.int64]

_JSON_STRING = re.compile(rb'"([^"\\]*(?:\\.[^"\\]*)*)"(\s*:)?')
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")
_LINE_NUMBER = re.compile(rb"\s*L?(\d{1,9})(?:\t|\xe2\x86\x92|: ?| ?\| ?)")
_LONG_STRING = 256  # bytes


class Layout:
    def __init__(self, text: bytes, kind: LayoutKind = "plain") -> None:
        self.text, self.kind = text, kind
        self.escaped = kind in ("one_string", "strings")
        self.bodies = _bodies(text, kind)
        starts, ends = [], []
        for body in self.bodies:
            breaks = self._line_breaks(body)
            lines = zip([body.begin, *(b.end for b in breaks)], [*(b.begin for b in breaks), body.end], strict=True)
            for start, end in lines:
                if start < body.end:  # a final separator adds no line
                    starts.append(start)
                    ends.append(end)
        self.line_starts, self.line_ends = np.array(starts, np.int64), np.array(ends, np.int64)
        self._starts = starts  # single lookups are far quicker in a list

    @classmethod
    def best(cls, role: str, text: bytes) -> "Layout":
        if role == "system":
            return cls(text, "sources")
        is_mostly_strings = _is_json(text) and 2 * sum(body.size for body in _bodies(text, "strings")) >= len(text)
        return cls(text, "strings" if is_mostly_strings else "plain")

    def line_at(self, positions: Positions) -> Positions:
        return np.maximum(np.searchsorted(self.line_starts, positions, "right") - 1, 0)

    def lines_of(self, span: Span) -> range:
        first, last = (max(bisect_right(self._starts, position) - 1, 0) for position in (span.begin, span.end - 1))
        return range(first, last + 1)

    def is_in_body(self, positions: Positions) -> NDArray[np.bool_]:
        return np.searchsorted(np.ravel(self.bodies), positions, "right") % 2 == 1  # type: ignore[no-any-return]

    def safe_cut(self, position: int) -> int:
        """The start of the character, or of the escape, that holds a byte."""
        while position < len(self.text) and self.text[position] & 0xC0 == 0x80:
            position -= 1
        if self.escaped and (index := int(np.searchsorted(self._escapes, position, "right"))) % 2:
            return int(self._escapes[index - 1])
        return position

    def inserted(self, note: str) -> str:
        return json.dumps(note, ensure_ascii=False)[1:-1] if self.escaped else note

    def starts_line(self, position: int) -> bool:
        return bisect_left(self._starts, position) < bisect_right(self._starts, position)

    def lines(self) -> list[bytes]:
        """As plain text, without CR and without the numbers that the tool printed."""
        lines = [self.text[start:end] for start, end in zip(self.line_starts, self.line_ends, strict=True)]
        if self.escaped:
            lines = [line.encode(errors="replace") for line in json.loads(b'["' + b'","'.join(lines) + b'"]')]
        if self._is_numbered:
            lines = [line[number.end() :] if (number := _LINE_NUMBER.match(line)) else line for line in lines]
        return [line.replace(b"\r", b"") for line in lines]

    def describe(self, span: Span) -> str:
        """Such as "lines 3-9": the numbers that the tool printed, else those within the body."""
        lines = self.lines_of(span)
        first, last = lines[0], lines[-1]
        if first != last:
            return f"lines {self._number(first, 1)}-{self._number(last, -1)}"
        is_whole = span.begin == self.line_starts[first] and span.end >= self.line_ends[first]
        return f"{'' if is_whole else 'part of '}line {self._number(first, 1)}"

    @lazy
    def highest_number(self) -> int:
        return max(len(self.line_starts), self._number(len(self.line_starts) - 1, -1))

    def _number(self, line: int, inward: int) -> int:
        if self._is_numbered:
            for near in range(line, len(self.line_starts) if inward > 0 else -1, inward):
                if printed := self._printed_number(near):
                    return printed
        body = self.bodies[bisect_right(self.bodies, self._starts[line], key=lambda body: body.begin) - 1].begin
        return line - bisect_left(self._starts, body) + 1

    def _printed_number(self, line: int) -> int | None:
        opening = self.text[self.line_starts[line] : self.line_ends[line]][:32]
        if self.escaped:
            opening = opening.replace(rb"\t", b"\t").replace(rb"\u2192", "→".encode())
        return int(number[1]) if (number := _LINE_NUMBER.match(opening)) else None

    @lazy
    def _is_numbered(self) -> bool:
        """Whether most lines carry the number after their predecessor's. Times and ids at a line's start do not."""
        sampled = range(1, len(self.line_starts), max(1, len(self.line_starts) // 64))
        pairs = [(self._printed_number(line - 1), self._printed_number(line)) for line in sampled]
        return 2 * sum(before is not None and after == before + 1 for before, after in pairs) > len(pairs)

    @lazy
    def _escapes(self) -> Positions:
        """Begin, end, begin, end..."""
        return np.array([match.span() for body in self.bodies for match in _ESCAPE.finditer(self.text, *body)]).ravel()

    def _line_breaks(self, body: Span) -> list[Span]:
        pattern = _ESCAPE if self.escaped else re.compile(rb"\n")
        matches = pattern.finditer(self.text, *body)
        return [Span(*match.span()) for match in matches if match[0] in (b"\n", rb"\n", rb"\u000a", rb"\u000A")]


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
