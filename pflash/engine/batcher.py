"""Joins the decode steps of several streams into one pass over the weights, on a thread of its own."""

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
    error: Exception | None = None
    started: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


class Batcher:
    def __init__(self, decoder: _native.Decoder, lock: Turns) -> None:
        self._decoder, self._lock = decoder, lock
        self._changed = threading.Condition()
        self._streams, self._is_serving = 0, False
        self._waiting: list[Step] = []

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Passes wait a little for every open stream."""
        with self._changed:
            if not self._is_serving:
                threading.Thread(target=self._serve, name="decode", daemon=True).start()
            self._streams, self._is_serving = self._streams + 1, True
        try:
            yield
        finally:
            with self._changed:
                self._streams -= 1
                self._changed.notify()

    def start(self, step: Step) -> None:
        """Returns once the device is at work, so that nothing that the caller does next can hold it up."""
        with self._changed:
            self._waiting.append(step)
            if len(self._waiting) in (1, self._streams):
                self._changed.notify()
        step.started.wait()

    def _serve(self) -> None:
        while self._await_steps():
            self._run_waiting()

    def _await_steps(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._streams)
            self._changed.wait_for(lambda: len(self._waiting) >= self._streams, _PATIENCE_SECONDS)
            self._is_serving = bool(self._waiting)
            return self._is_serving

    def _run_waiting(self) -> None:
        with self._lock:
            with self._changed:
                steps, self._waiting = self._waiting, []
            try:
                self._decode(steps)
            except Exception as error:
                for step in steps:
                    step.error = step.error or error
        for step in steps:
            step.started.set()
            step.done.set()

    def _decode(self, steps: list[Step]) -> None:
        began, fed = time.perf_counter(), {}
        self._decoder.unpark()
        for step in steps:
            try:
                fed[step] = step.tokens(len(steps))
            except Exception as error:
                step.error = error
        if not fed:
            return
        feeds = [_native.Feed(step.sequence, tokens, len(tokens), len(tokens) > 1) for step, tokens in fed.items()]
        running = _native.Pass(self._decoder, feeds, _native.Phase.DECODE)
        for step in steps:
            step.started.set()
        logits = running.finish()
        for step, tokens in fed.items():
            step.logits, logits = logits[: len(tokens)], logits[len(tokens) :]
        if len(steps) == 1:
            steps[0].seconds_alone = time.perf_counter() - began
