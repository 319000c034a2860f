"""Reads text that arrives in pieces. Each step is a generator that pauses until it has enough to decide, so that the
result never depends on where the pieces were cut."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
_JSON_MARK = re.compile(r'["{}\[\]<]')
_STRING_MARK = re.compile(r'["\\]')


class Scanner:
    def __init__(self) -> None:
        self.text, self.position, self.ended = "", 0, False

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def has_more(self) -> Step[bool]:
        while self.position == len(self.text) and not self.ended:
            yield
        return self.position < len(self.text)

    def skip_space(self) -> Step[None]:
        while (yield from self.has_more()):
            word = _NOT_SPACE.search(self.text, self.position)
            self.position = word.start() if word else len(self.text)
            if word:
                return

    def peek(self, *literals: str) -> Step[str | None]:
        """Which of them comes next, after any white space."""
        start = self.position
        found = yield from self.accept(*literals)
        self.position = start
        return found

    def accept(self, *literals: str) -> Step[str | None]:
        """Passes white space and one of them, or nothing."""
        start = self.position
        yield from self.skip_space()
        while not (found := next((item for item in literals if self.text.startswith(item, self.position)), None)):
            if not self._could_begin(self.position, literals):
                self.position = start
                return None
            yield
        self.position += len(found)
        return found

    def until(self, markers: tuple[str, ...], sink: Sink = len) -> Step[str | None]:
        """Passes the first marker, and gives what came before it to `sink`. None at the end of the text."""
        longest = max(map(len, markers), default=0)
        while True:
            places = ((self.text.find(marker, self.position), marker) for marker in markers)
            stop, marker = min((place for place in places if place[0] >= 0), default=(len(self.text), None))
            undecided = range(max(self.position, len(self.text) - longest + 1), stop)
            safe = next((at for at in undecided if self._could_begin(at, markers)), stop)
            self._hand_over(safe, sink)
            if safe == stop and (marker or self.ended):
                self.position += len(marker or "")
                return marker
            yield

    def json_value(self, sink: Sink = len) -> Step[bool]:
        """Passes the object or string that comes next, without checking it. False if a tag or the end cuts it short."""
        yield from self.skip_space()
        depth, in_string = 0, False
        while (yield from self.has_more()):
            mark = (_STRING_MARK if in_string else _JSON_MARK).search(self.text, self.position)
            if mark and mark[0] == "<":
                self._hand_over(mark.start(), sink)
                return False
            self._hand_over(mark.end() if mark else len(self.text), sink)
            if mark is None:
                continue
            if mark[0] == "\\" and (yield from self.has_more()):
                self._hand_over(self.position + 1, sink)
            in_string ^= mark[0] == '"'
            depth += (mark[0] in "{[") - (mark[0] in "}]")
            if depth <= 0 and not in_string:
                return True
        return False

    def _could_begin(self, at: int, literals: tuple[str, ...]) -> bool:
        rest = self.text[at:]
        return not self.ended and any(len(rest) < len(item) and item.startswith(rest) for item in literals)

    def _hand_over(self, end: int, sink: Sink) -> None:
        if end > self.position:
            sink(self.text[self.position : end])
            self.position = end
