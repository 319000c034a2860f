"""Runs the drafter beside the target: taking turns with it, or with the target parked."""

import logging
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from pflash import _native
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.scorer import Scorer
from pflash.compression.selection.scores import Scores
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.planning.plan import Choices
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device
from pflash.runtime.fair_lock import FairLock

log = logging.getLogger(__name__)


class _Sharing(Cancellation):
    """Scoring checks for cancellation between its passes, which is where others can have the device."""

    def __init__(self, cancellation: Cancellation, lock: FairLock) -> None:
        super().__init__()
        self._cancellation, self._lock = cancellation, lock

    def is_set(self) -> bool:
        self._lock.share()
        return self._cancellation.is_set()


class PlacedScorer:
    """Callers hold `pipeline_lock`, which others can have while the drafter works."""

    def __init__(
        self, scorer: Scorer, device: Device, choices: Choices, settings: Settings, pipeline_lock: FairLock
    ) -> None:
        self.tokenizer, self.spec = scorer.tokenizer, scorer.spec
        self.park_target: Callable[[], AbstractContextManager[object]] = ExitStack
        self.parking_seconds = weakref.WeakKeyDictionary[Cancellation, float]()  # by request
        self._scorer, self._device, self._choices, self._settings = scorer, device, choices, settings
        self._pipeline_lock, self._scoring, self._is_untidy = pipeline_lock, FairLock(), False
        self._put_away()

    def score(self, task: Task, cancellation: Cancellation) -> Scores:
        asked = time.perf_counter()
        with self._pipeline_lock.released(), self._scoring.unless(cancellation), self._device.lock:
            started, self._is_untidy = time.perf_counter(), True
            if self._choices.parks:
                with self.park_target():
                    try:
                        scores, seconds = self._timed(task, cancellation)
                    finally:
                        self._put_away()
                cost = time.perf_counter() - started - seconds
                self.parking_seconds[cancellation] = self.parking_seconds.get(cancellation, 0) + cost
                log.info("parking the target for the drafter cost %.2f s", cost)
            else:
                scores, seconds = self._timed(task, _Sharing(cancellation, self._device.lock))
        waited_ms = 1000 * (time.perf_counter() - asked - seconds)
        return replace(scores, forward_ms=scores.forward_ms + waited_ms) if scores.forward_ms else scores

    def forget(self) -> None:
        with self._scoring, self._device.lock:
            self._scorer.forget()

    def tidy(self) -> None:
        """Nobody waits for this, so call it after the reply. If the drafter is at work, that request will."""
        if self._is_untidy and not self._scoring.is_held:
            with self._scoring, self._device.lock:
                self._put_away()

    def _timed(self, task: Task, cancellation: Cancellation) -> tuple[Scores, float]:
        if not self._choices.sessions_stay:
            self._put_sessions_away()  # the request before may not have ended yet
        try:
            for head in self._scorer.heads:
                head.drafter.unpark()
        except _native.NativeError as error:
            raise CompressionError("compress_failed", str(error)) from None
        started = time.perf_counter()
        return self._scorer.score(task, cancellation), time.perf_counter() - started

    def _put_away(self) -> None:
        self._is_untidy = False
        if not self._choices.sessions_stay:
            self._put_sessions_away()
        self._scorer.tidy(self._settings)
        for head in () if self._choices.drafter_stays else self._scorer.heads:
            head.release_scratch()
            head.drafter.park()

    def _put_sessions_away(self) -> None:
        if self._settings.residency == "request-scoped":
            return self._scorer.forget()
        try:
            self._scorer.offload_sessions(self._settings.offload_pinned)
        except (_native.NativeError, MemoryError) as error:
            log.warning("the drafter's sessions are dropped, because the host has no room for them: %s", error)
            self._scorer.forget()
