"""One reply's decode steps, with guesses checked along the way."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.engine.batcher import Batcher, Step
from pflash.speculation.pace import Costs, Pace
from pflash.speculation.speculator import Speculator

_CHEAP_ROWS = 8  # that share one reading of the weights


@dataclass
class Tally:
    guessed: int = 0
    accepted: int = 0


class Stream:
    def __init__(
        self,
        decoder: _native.Decoder,
        batcher: Batcher,
        sequence: _native.Sequence,
        speculator: Speculator | None,
        costs: Costs,
        tally: Tally,
    ) -> None:
        self._decoder, self._batcher, self._sequence = decoder, batcher, sequence
        self._speculator, self._costs, self._pace, self._tally = speculator, costs, Pace(costs), tally
        self._guesses: list[int] = []  # of the last pass
        self._accepted = 0
        self._logits = np.zeros((0, 0), np.float32)
        self._step: Step | None = None  # that is running

    def feed(self, token: int, most_guesses: int) -> None:
        """Starts work on the token's logits, unless it was guessed and already has them."""
        evidence = self._speculator.add(token) if self._speculator else 0
        if self._guesses[self._accepted : self._accepted + 1] == [token]:
            self._accepted += 1
            self._tally.accepted += 1
        else:
            self._step = Step(self._sequence, lambda streams: self._next_feed(token, evidence, most_guesses, streams))
            self._batcher.start(self._step)

    def logits(self) -> NDArray[np.float32]:
        """Of what follows the token that was fed last."""
        if step := self._step:
            self.close()
            if step.error:
                raise step.error
            self._logits = step.logits
            if step.seconds_alone:
                self._costs.note(len(self._guesses), step.seconds_alone)
        row: NDArray[np.float32] = self._logits[self._accepted]
        return row

    def close(self) -> None:
        if self._step:
            self._step.done.wait()
        self._step = None

    def _next_feed(self, token: int, evidence: int, most_guesses: int, streams: int) -> list[int]:
        if self._guesses:
            self._decoder.rewind(self._sequence, self._sequence.length - len(self._guesses) + self._accepted)
            self._pace.note(len(self._guesses), self._accepted)
        count = self._pace.guesses(evidence, min(most_guesses, _CHEAP_ROWS // streams - 1))
        self._guesses, self._accepted = self._speculator.guess(count) if self._speculator and count else [], 0
        self._tally.guessed += len(self._guesses)
        return [token, *self._guesses]
