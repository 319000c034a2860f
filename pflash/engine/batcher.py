"""Joins the decode steps of several threads into one pass over the weights. The last thread to arrive runs it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.turns import Turns

_PATIENCE_SECONDS = 0.02  # with a stream that is slow to come back; it joins the next pass


@dataclass(eq=False)
class Step:
    sequence: _native.Sequence
    # Called under the device's lock, with the number of streams in the pass. Tokens after the first are guesses.
    tokens: Callable[[int], list[int]]
    logits: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))  # a row per token
    seconds_alone: float | None = None  # if nothing else was in the pass
    error: BaseException | None = None
    is_done: bool = False


class Batcher:
    def __init__(self, decoder: _native.Decoder, lock: Turns) -> None:
        self._decoder, self._lock = decoder, lock
        self._changed = threading.Condition()
        self._streams, self._is_running = 0, False
        self._waiting: list[Step] = []

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Passes wait a little for every open stream."""
        self._count_stream(1)
        try:
            yield
        finally:
            self._count_stream(-1)

    def run(self, step: Step) -> None:
        with self._changed:
            self._waiting.append(step)
            while not step.is_done:
                if self._is_running:
                    self._changed.wait()
                    continue
                is_due = len(self._waiting) >= self._streams or not self._changed.wait(_PATIENCE_SECONDS)
                if is_due and not (self._is_running or step.is_done):
                    self._lead()
        if step.error:
            raise step.error

    def _count_stream(self, change: int) -> None:
        with self._changed:
            self._streams += change
            self._changed.notify_all()

    def _lead(self) -> None:
        """Is called with the condition held, and lets go of it meanwhile."""
        self._is_running, steps = True, []
        self._changed.release()
        try:
            with self._lock:
                with self._changed:
                    steps, self._waiting = self._waiting, []
                self._decode(steps)
        except BaseException as error:
            for step in steps:
                step.error = step.error or error
        finally:
            self._changed.acquire()
            for step in steps:
                step.is_done = True
            self._is_running = False
            self._changed.notify_all()

    def _decode(self, steps: list[Step]) -> None:
        started, fed = time.perf_counter(), {}
        self._decoder.unpark()
        for step in steps:
            try:
                fed[step] = step.tokens(len(steps))
            except Exception as error:
                step.error = error
        if not fed:
            return
        feeds = [_native.Feed(step.sequence, tokens, len(tokens), len(tokens) > 1) for step, tokens in fed.items()]
        logits = _native.Pass(self._decoder, feeds, _native.Phase.DECODE).finish()
        for step, tokens in fed.items():
            step.logits, logits = logits[: len(tokens)], logits[len(tokens) :]
        if len(steps) == 1:
            steps[0].seconds_alone = time.perf_counter() - started
