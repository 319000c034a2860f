"""What the readers of calls share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Literal

from pflash.replies.scanner import Scanner, Step
from pflash.replies.schemas import Parameters

# "none" has added nothing, "cut" has left the arguments invalid, and "untidy" had stray text or no closing tag.
Outcome = Literal["none", "cut", "untidy", "whole"]
Add = Callable[[Literal["call", "arguments"], str], None]


class CallReader(ABC):
    openers: tuple[str, ...] = ()  # without any, calls can only lead the reply
    closers: tuple[str, ...] = ()

    def __init__(self, scanner: Scanner, tools: Mapping[str, Parameters], add: Add) -> None:
        self._scanner, self._tools, self._add = scanner, tools, add
        self.body: int | None = None  # where the text inside the latest call's opening tag starts, once it is a call

    @abstractmethod
    def begins(self, opener: str) -> Step[bool]:
        """Passes as much after the opener as shows that a call is meant, or being shown."""

    @abstractmethod
    def read(self, opener: str) -> Step[Outcome]:
        """From just after the opener to the end of the arguments."""

    @abstractmethod
    def close(self) -> Step[None]:
        """Passes the markup that is left after the arguments."""

    def begun(self) -> str:
        """The latest call so far, from inside its opening tag on."""
        return self._scanner.data[self.body :].decode()
