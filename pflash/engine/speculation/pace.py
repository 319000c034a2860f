"""How many tokens are worth guessing."""

from collections import deque
from statistics import median

_MEMORY = 0.85  # of the outcomes so far, at each check
_RETRY_STEPS = 32  # after this many steps without a guess, one is tried
_LEAST_GAIN = 1.05
_SAMPLES = 15
_STEP = 8  # rows, in which long guesses grow; a GPU records each shape of pass


class Costs:
    """What a guess adds to the time of a step on this device, as measured; the engine has one."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._per_guess: deque[float] = deque([0.15] * 3, maxlen=_SAMPLES)

    @property
    def is_unmeasured(self) -> bool:
        return len(self._plain) < 3

    @property
    def per_guess(self) -> float:
        return median(self._per_guess.copy())

    def note(self, guesses: int, seconds: float) -> None:
        if not guesses:
            self._plain.append(seconds)
        elif not self.is_unmeasured:
            self._per_guess.append(max(0.01, (seconds / median(self._plain.copy()) - 1) / guesses))


class Pace:
    """One reply's record."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._hits = self._misses = 0.0
        self._idle_steps = 0

    def guesses(self, evidence: int, most: int, streams: int = 1) -> int:
        """`evidence` counts like that many right guesses; 0 means that there is nothing to guess. All the `streams`
        of the step wait for a guess."""
        if not evidence or most < 1 or self._costs.is_unmeasured:
            return 0
        chance, alone = (self._hits + evidence) / (self._hits + evidence + self._misses + 2), self._costs.per_guess
        cost = alone * streams / (1 + alone * (streams - 1))
        counts = [count for count in range(most + 1) if count < _STEP or (count + 1) % _STEP == 0]
        speeds = [(1 - chance ** (count + 1)) / (1 - chance) / (1 + cost * count) for count in counts]
        best = counts[speeds.index(max(speeds))] if max(speeds) >= _LEAST_GAIN else 0
        return best or int(self._idle_steps + 1 >= _RETRY_STEPS)

    def note(self, guessed: int, accepted: int) -> None:
        """Of each step that had something to guess, even if it did not."""
        self._idle_steps = 0 if guessed else self._idle_steps + 1
        if guessed:
            self._hits = _MEMORY * self._hits + accepted
            self._misses = _MEMORY * self._misses + (accepted < guessed)
