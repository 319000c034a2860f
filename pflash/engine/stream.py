"""One reply on its way through the decode thread, with guesses checked along the way."""

import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.engine.hand_over import received, without_frames
from pflash.engine.limits import MOST_GUESSES
from pflash.engine.sampling import Mask, Sampler
from pflash.engine.speculation.pace import Costs, Pace
from pflash.engine.speculation.speculator import Speculator
from pflash.runtime.cancellation import Cancellation

Logits = NDArray[np.float32]


class Guide(Protocol):
    """What must happen between one token and the next, such as a grammar's mask. It runs on the decode thread, ahead
    of the reply's reader."""

    def allowed(self, vocabulary: int) -> Mask | None:
        """The tokens that may come next; None for all."""

    def accept(self, token: int) -> bool:
        """Returns whether the reply goes on."""


@dataclass
class Picker:
    """Picks one reply's tokens, in order."""

    sampler: Sampler
    vocabulary: int
    cancellation: Cancellation
    guide: Guide | None
    watch: Callable[[Logits], None] | None  # gets each token's logits, which then have to leave the device
    token: int = _native.NO_TOKEN  # the latest
    goes_on: bool = True
    is_plain: bool = False  # the latest order depends on nothing but its token's place

    def order(self, read_logits: Callable[[], Logits]) -> _native.DrawOrder:
        self.cancellation.check()
        allowed = self.guide.allowed(self.vocabulary) if self.guide else None
        order, self.is_plain = self.sampler.order(allowed), allowed is None and not self.sampler.changes_logits
        if self.watch:
            self.watch(read_logits())
        return order

    def accept(self, token: int) -> None:
        self.sampler.note(token)
        self.token, self.goes_on = token, not self.guide or self.guide.accept(token)


@dataclass
class Tally:
    guessed: int = 0
    accepted: int = 0


class Stream:
    """Whatever fails in it ends this reply, and no other."""

    def __init__(
        self,
        sequence: _native.Sequence,
        left: int,
        more: Callable[[], int],
        picker: Picker,
        speculator: Speculator | None,
        costs: Costs,
        tally: Tally,
    ) -> None:
        """It may pick `left` tokens, and as many more as `more` allows when it is asked, with the device."""
        self._sequence, self._left, self._more, self._picker = sequence, left, more, picker
        self.speculator, self._costs, self._pace, self._tally = speculator, costs, Pace(costs), tally
        self._evidence = speculator.add(picker.token) if speculator else 0
        self.guesses: list[int] = []  # of the present pass
        self.accepted = 0
        self._picked: list[int | Exception | None] = []  # None ends it
        self._published = SimpleQueue[int | Exception | None]()
        self._is_unwanted, self._is_released, self.has_ended = False, threading.Event(), False

    def tokens(self) -> Generator[int, None, None]:
        """For the request's own thread. Closing it waits until no pass has the sequence."""
        try:
            while (token := received(self._published)) is not None:
                yield token
        finally:
            self._is_unwanted = True
            self._is_released.wait()

    def is_wanted(self) -> bool:
        if self._is_unwanted:
            self.end()
        return not self.has_ended

    def wanted_guesses(self, streams: int) -> int:
        most = min(self._left - 1, self.speculator.most) if self.speculator else 0
        return self._pace.guesses(self._evidence, most, streams)

    def is_steady(self, streams: int) -> bool:
        """Whether a plain step will follow this one, as far as can be told before its token is drawn."""
        return self._left > 1 and not (self._is_unwanted or self.wanted_guesses(streams))

    def try_guesses(self, guesses: list[int]) -> None:
        self.guesses, self.accepted = guesses, 0
        self._tally.guessed += len(guesses)

    def feed(self) -> _native.Feed:
        tokens = [self._picker.token, *self.guesses]
        return _native.Feed(self._sequence, tokens, len(tokens), tentative=len(tokens) > 1)

    def feed_ahead(self) -> _native.Feed:
        """For a pass that takes its token on the device."""
        return _native.Feed(self._sequence, [0], 1)

    def note_cost(self, seconds: float) -> None:
        """Of a pass that it had to itself."""
        self._costs.note(len(self.guesses), seconds)

    def order(self, logits: _native.DeviceLogits, row: int) -> _native.DrawOrder | None:
        """None if the reply has ended."""
        try:
            return None if self.has_ended else self._picker.order(lambda: logits.row(row))
        except Exception as error:
            self.end(error)
            return None

    @property
    def is_plain(self) -> bool:
        return self._picker.is_plain

    def plain_orders(self) -> list[_native.DrawOrder]:
        """For each row of the pass."""
        return [self._picker.sampler.order(ahead=place) for place in range(1 + len(self.guesses))]

    def take(self, token: int) -> bool:
        """Returns whether the token was guessed, so that the pass's next row follows from it."""
        try:
            self._picker.accept(token)
            self._picked.append(token)
            self._left -= 1
            if self._left <= MOST_GUESSES and self._picker.goes_on:
                self._left += self._more()
            if not (self._picker.goes_on and self._left):
                self.end()
                return False
            had_evidence, self._evidence = self._evidence, self.speculator.add(token) if self.speculator else 0
        except Exception as error:
            self.end(error)
            return False
        if token in self.guesses[self.accepted : self.accepted + 1]:
            self.accepted += 1
            self._tally.accepted += 1
            return True
        if self.guesses or had_evidence:
            self._pace.note(len(self.guesses), self.accepted)
        return False

    def end(self, error: Exception | None = None) -> None:
        if not self.has_ended:
            self._picked.append(error and without_frames(error))
            self.has_ended = True

    def publish(self) -> None:
        if self.has_ended and not self._is_released.is_set():
            del self._sequence, self._more, self.speculator  # their memory is the request's to give back
            self._is_released.set()
        for item in self._picked:
            self._published.put(item)
        self._picked = []


def guess_together(streams: list[Stream], rows: int) -> None:
    """Gives each stream its guesses for the next pass, that many at most in all. The caller has the device."""
    wanted = {stream: count for stream in streams if (count := stream.wanted_guesses(len(streams)))}
    counts, guessed = {}, {}
    for served, stream in enumerate(sorted(wanted, key=wanted.__getitem__)):
        if stream.speculator and (count := min(wanted[stream], rows // (len(wanted) - served))):
            counts[stream.speculator], rows = count, rows - count
    if counts:
        try:
            guessed = dict(zip(counts, next(iter(counts)).guess_all(counts), strict=True))
        except Exception as error:
            for stream in wanted:
                stream.end(error)
    for stream in streams:
        stream.try_guesses(guessed.get(stream.speculator, []) if stream.speculator else [])
