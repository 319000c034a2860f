"""Runs the drafter beside the target: taking turns with it, or with the target parked."""

import logging
import time
import weakref
from dataclasses import replace

from pflash import _native
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.scorer import Scorer
from pflash.compression.selection.scores import Scores
from pflash.config.settings import Settings
from pflash.engine.engine import Engine
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.errors import CompressionError
from pflash.planning.plan import Choices
from pflash.runtime.cancellation import Cancellation

log = logging.getLogger(__name__)


class Residency:
    """Moves the drafter and its sessions to the device and off it. It starts with them put away."""

    def __init__(self, scorer: Scorer, choices: Choices, settings: Settings) -> None:
        self.scorer, self._choices, self._settings = scorer, choices, settings
        self.put_away()

    def bring(self) -> None:
        self.is_untidy = True
        self._put_sessions_away()  # the request before may not have ended yet
        try:
            for head in self.scorer.heads:
                head.drafter.unpark()
        except _native.NativeError as error:
            raise CompressionError("compress_failed", str(error)) from None

    def put_away(self) -> None:
        self.is_untidy = False
        self._put_sessions_away()
        self.scorer.tidy(self._settings)
        for head in () if self._choices.drafter_stays else self.scorer.heads:
            head.release_scratch()
            head.drafter.park()

    def _put_sessions_away(self) -> None:
        if self._choices.sessions_stay:
            return
        if self._settings.residency == "request-scoped":
            return self.scorer.forget()
        try:
            self.scorer.offload_sessions(self._settings.offload_pinned)
        except (_native.NativeError, MemoryError) as error:
            log.warning("the drafter's sessions are dropped, because the host has no room for them: %s", error)
            self.scorer.forget()


class PlacedScorer:
    """Each scoring is a job of the drafter's device, and holds the drafter until it ends."""

    def __init__(self, residency: Residency, scheduler: Scheduler, to_park: Engine | None) -> None:
        self._scorer, self._residency, self._scheduler, self._to_park = residency.scorer, residency, scheduler, to_park
        self.tokenizer, self.spec = self._scorer.tokenizer, self._scorer.spec
        self.embed = self._scorer.embedding_by(scheduler)
        self.parking_seconds = weakref.WeakKeyDictionary[Cancellation, float]()  # by request

    def score(self, task: Task, cancellation: Cancellation) -> Scores:
        asked, tokens = time.perf_counter(), len(task.prompt)
        after = int(task.keep_ratio * tokens)
        with self._scheduler.job(Priority.of(tokens), tokens, cancellation, after) as job, job.holding(self._scorer):
            if self._to_park:
                scores, seconds = self._score_parked(self._to_park, task, cancellation)
            else:
                scores, seconds = self._timed(task, job)
        waited_ms = 1000 * (time.perf_counter() - asked - seconds)
        return replace(scores, forward_ms=scores.forward_ms + waited_ms) if scores.forward_ms else scores

    def forget(self) -> None:
        with self._scheduler.job() as job, job.holding(self._scorer):
            self._scorer.forget()

    def tidy(self) -> None:
        """Nobody waits for this, so call it after the reply. If the drafter is at work, that request will."""
        if self._residency.is_untidy:
            with self._scheduler.job():
                if self._scorer not in self._scheduler.holders:
                    self._residency.put_away()

    def _score_parked(self, target: Engine, task: Task, cancellation: Cancellation) -> tuple[Scores, float]:
        """No other job could run, so the scorer's pauses go to a scheduler of its own."""
        cancellation.check()
        started = time.perf_counter()
        with target.parked(), Scheduler().job(tokens=len(task.prompt), cancellation=cancellation) as alone:
            try:
                scores, seconds = self._timed(task, alone)
            finally:
                self._residency.put_away()
        cost = time.perf_counter() - started - seconds
        self.parking_seconds[cancellation] = self.parking_seconds.get(cancellation, 0) + cost
        log.info("parking the target for the drafter cost %.2f s", cost)
        return scores, seconds

    def _timed(self, task: Task, job: Job) -> tuple[Scores, float]:
        self._residency.bring()
        started = time.perf_counter()
        return self._scorer.score_as(job, task), time.perf_counter() - started
