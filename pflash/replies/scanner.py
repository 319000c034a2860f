"""Reads text that arrives in pieces. Each step is a generator that pauses until it has enough to decide, so that the
result never depends on where the pieces were cut."""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(rb"\S")
_END_OF_TAG = re.compile(rb"(?<=>)|[\n<]")
_LONGEST_TAG = 512


class Scanner:
    """Positions count bytes, because a string would be copied each time it grew."""

    def __init__(self, reserved: Collection[str]) -> None:
        """The `reserved` tags count only as tokens of their own."""
        self.data, self.position, self.ended, self.truncated = bytearray(), 0, False, False
        self._reserved, self._reserved_ends, self._origin = reserved, set[int](), 0

    def extend(self, text: str, is_reserved: bool) -> None:
        self.data += text.encode()
        if is_reserved:
            self._reserved_ends.add(len(self.data))

    def is_real(self, tag: str) -> bool:
        """Of the tag that was just passed."""
        return tag not in self._reserved or self._origin + self.position in self._reserved_ends

    def alone_since(self, start: int) -> "Scanner":
        """For that part, as if it were the whole text."""
        part = Scanner(self._reserved)
        part.data, part.ended = self.data[start : self.position], True
        part._reserved_ends, part._origin = self._reserved_ends, start
        return part

    def since(self, start: int) -> str:
        return self.data[start : self.position].decode()

    def has_more(self) -> Step[bool]:
        while self.position == len(self.data) and not self.ended:
            yield
        return self.position < len(self.data)

    def skip_space(self) -> Step[bool]:
        """False if nothing else is left."""
        while (yield from self.has_more()):
            word = _NOT_SPACE.search(self.data, self.position)
            self.position = word.start() if word else len(self.data)
            if word:
                return True
        return False

    def peek(self, step: Step[T]) -> Step[T]:
        """What the step finds, without moving."""
        start = self.position
        found = yield from step
        self.position = start
        return found

    def take(self, *literals: str) -> Step[str | None]:
        """Passes one of them, or nothing."""
        while (found := _pattern(literals, self.ended).match(self.data, self.position)) and found.lastgroup:
            yield
        self.position += len(found[0]) if found else 0
        return found[0].decode() if found else None

    def accept(self, *literals: str) -> Step[str | None]:
        """Passes white space and one of them, or nothing."""
        start = self.position
        yield from self.skip_space()
        if not (found := (yield from self.take(*literals))):
            self.position = start
        return found

    def until(self, markers: tuple[str, ...], sink: Sink = len) -> Step[str | None]:
        """Passes the first marker, and gives what came before it to `sink`. None at the end of the text."""
        while True:
            found = _pattern(markers, self.ended).search(self.data, self.position)
            start, self.position = self.position, found.start() if found else len(self.data)
            if self.position > start:
                sink(self.since(start))
            if found and not found.lastgroup:
                self.position = found.end()
                return found[0].decode()
            if self.ended:
                return None
            yield

    def tag(self) -> Step[str]:
        """Passes white space and what may be a tag: through a `>`, or up to a new line or `<`. Empty at the end."""
        if not (yield from self.skip_space()):
            return ""
        start, limit = self.position, self.position + _LONGEST_TAG
        while not (end := _END_OF_TAG.search(self.data, start + 1, limit)) and len(self.data) < limit:
            if self.ended:
                break
            yield
        tag = self.data[start : end.start() if end else limit].decode(errors="ignore")  # the limit may cut a character
        self.position += len(tag.encode())
        return tag


@cache
def _pattern(markers: tuple[str, ...], has_ended: bool) -> re.Pattern[bytes]:
    """Finds the longest marker, or in a named group what may yet become one."""
    whole = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)] or ["(?!)"]
    begun = "|".join(re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    return re.compile("|".join(whole if has_ended else [rf"(?P<begun>{begun})\Z", *whole]).encode())
