"""One reply on its way through the decode thread, with guesses checked along the way."""

import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.engine.speculation.pace import Costs, Pace
from pflash.engine.speculation.speculator import Speculator

Logits = NDArray[np.float32]


class Guide(Protocol):
    """What must happen between one token and the next, such as a grammar's mask. It runs on the decode thread, ahead
    of the reply's reader."""

    def steer(self, logits: Logits) -> Logits: ...

    def accept(self, token: int) -> bool:
        """Returns whether the reply goes on."""


@dataclass
class Tally:
    guessed: int = 0
    accepted: int = 0


class Stream:
    """Whatever fails in it ends this reply, and no other."""

    def __init__(
        self,
        decoder: _native.Decoder,
        sequence: _native.Sequence,
        first_token: int,
        left: int,
        pick: Callable[[Logits], tuple[int, bool]],  # the next token, and whether the reply goes on
        speculator: Speculator | None,
        costs: Costs,
        tally: Tally,
    ) -> None:
        self._decoder, self._sequence, self._token, self._left, self._pick = decoder, sequence, first_token, left, pick
        self._speculator, self._costs, self._pace, self._tally = speculator, costs, Pace(costs), tally
        self._evidence = speculator.add(first_token) if speculator else 0
        self._guesses: list[int] = []  # of the last pass
        self._accepted = 0
        self._picked: list[int | Exception | None] = []  # None ends it
        self._published = SimpleQueue[int | Exception | None]()
        self._is_unwanted, self._is_released, self.has_ended = False, threading.Event(), False

    def tokens(self) -> Generator[int, None, None]:
        """For the request's own thread. Closing it waits until no pass has the sequence."""
        try:
            while (item := self._published.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self._is_unwanted = True
            self._is_released.wait()

    def next_tokens(self, most: int) -> list[int]:
        """The last token and then guesses; or nothing, if the reply has ended. The caller has the device."""
        try:
            if self._is_unwanted:
                self.end()
                return []
            if self._guesses:
                self._decoder.rewind(self._sequence, self._sequence.length - len(self._guesses) + self._accepted)
                self._pace.note(len(self._guesses), self._accepted)
            count = self._pace.guesses(self._evidence, min(self._left, most) - 1)
            self._guesses, self._accepted = self._speculator.guess(count) if self._speculator and count else [], 0
        except Exception as error:
            self.end(error)
            return []
        self._tally.guessed += len(self._guesses)
        return [self._token, *self._guesses]

    def feed(self, tokens: list[int]) -> _native.Feed:
        return _native.Feed(self._sequence, tokens, len(tokens), tentative=len(tokens) > 1)

    def take(self, logits: Logits, seconds_alone: float | None) -> None:
        """Picks from a row of logits for as long as the guess that led to it was right."""
        if seconds_alone:
            self._costs.note(len(self._guesses), seconds_alone)
        try:
            for row, guess in zip(logits, [*self._guesses, None], strict=True):
                self._token, goes_on = self._pick(row)
                self._picked.append(self._token)
                self._left -= 1
                if not (goes_on and self._left):
                    return self.end()
                self._evidence = self._speculator.add(self._token) if self._speculator else 0
                if self._token != guess:
                    return
                self._accepted += 1
                self._tally.accepted += 1
        except Exception as error:
            self.end(error)

    def end(self, error: Exception | None = None) -> None:
        if not self.has_ended:
            if self._guesses and not error:
                self._decoder.rewind(self._sequence, self._sequence.length)  # only frees the memory for undoing
            self._picked.append(error)
            self.has_ended = True

    def publish(self) -> None:
        if self.has_ended:
            del self._sequence, self._speculator  # their memory is the request's to give back
            self._is_released.set()
        for item in self._picked:
            self._published.put(item)
        self._picked = []
