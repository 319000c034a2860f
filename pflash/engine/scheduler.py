"""The owner of a device. Whatever uses the device is a job, and one job has it at a time.

A job runs on the thread that opened it, so while nobody else wants the device, no step waits for a hand-over.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from pflash.engine.limits import SHORT_TOKENS
from pflash.runtime.cancellation import Cancellation, CancelledError

SLICE_SECONDS = 0.03  # that a job may run before it gives way to a decode step
_GATHERING_SECONDS = SLICE_SECONDS  # that a decode step lets short jobs go first, since they may bring it their prompts
_SHORT_SHARE = 4  # when both wait, short jobs get this many times the device's time that long ones do


class Priority(IntEnum):
    DECODE = 0
    SHORT = 1  # a short prompt, or a copy to or from the host
    LONG = 2
    IDLE = 3  # runs only while no other kind of job is open

    @classmethod
    def of(cls, tokens: int) -> "Priority":
        return cls.SHORT if tokens <= SHORT_TOKENS else cls.LONG


class Job:
    """Among jobs of one priority, the one whose request has the fewest tokens left goes first. A job ages by the
    tokens of each later one that finishes before it, so none waits for ever."""

    def __init__(self, scheduler: "Scheduler", priority: Priority, tokens: int, cancellation: Cancellation) -> None:
        self.priority, self.tokens, self.cancellation = priority, tokens, cancellation
        self.tokens_left, self.age = tokens, 0
        self.tokens_after = 0  # that its request will probably have to prefill once it has ended
        self.waits_since = 0.0
        self.wanted: object = None  # what it waits to hold
        self.turn = threading.Event()
        self.scheduler = scheduler

    def pause(self) -> None:
        """Marks a point at which others may have the device first."""
        if self.tokens:
            self.cancellation.progress = (max(0, self.tokens - self.tokens_left), self.tokens)
        self.scheduler.offer(self)

    def pause_or_stop(self) -> None:
        self.pause()
        self.cancellation.check()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work on the host, during which others have the device."""
        self.scheduler.release(self)
        try:
            yield
        finally:
            self.scheduler.acquire(self)

    @contextmanager
    def holding(self, thing: object) -> Iterator[None]:
        """Keeps a thing from other jobs, across pauses. A job that is cancelled stops waiting for it."""
        holders = self.scheduler.holders
        if thing in holders:
            self.wanted = thing
            with self.aside():
                pass
            self.wanted = None
            if thing in holders:
                raise CancelledError
        holders[thing] = self
        try:
            yield
        finally:
            del holders[thing]


class Scheduler:
    def __init__(self) -> None:
        self.holders: dict[object, Job] = {}  # changed only by the job that has the device
        self._guard = threading.Lock()
        self._open: list[Job] = []  # the oldest first
        self._waiting: set[Job] = set()
        self._running: Job | None = None
        self._since = self._counted = 0.0  # when the running job got the device, and up to when its time is counted
        self._owed_to_long, self._long_turn = 0.0, SLICE_SECONDS  # the seconds that they have earned, and need

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def is_awaited(self) -> bool:
        """By a job that is not idle work, or has to notice that it is cancelled."""
        return any(job.priority != Priority.IDLE or job.cancellation.is_set() for job in self._waiting.copy())

    @contextmanager
    def job(
        self,
        priority: Priority = Priority.SHORT,
        tokens: int = 0,
        cancellation: Cancellation | None = None,
        tokens_after: int = 0,
    ) -> Iterator[Job]:
        """Inside, the job has the device, except where it pauses or steps aside. One that is cancelled gets its
        turn soon, in order to notice."""
        job = Job(self, priority, tokens, cancellation or Cancellation())
        job.tokens_after = tokens_after
        with self._guard:
            self._open.append(job)
        try:
            self.acquire(job)
            yield job
        finally:
            with self._guard:
                for earlier in self._open[: self._open.index(job)]:
                    earlier.age += job.tokens * (earlier.priority == job.priority)
                self._open.remove(job)
            self.release(job)

    def acquire(self, job: Job) -> None:
        with self._guard:
            job.turn.clear()
            job.waits_since = time.perf_counter()
            self._waiting.add(job)
            if self._running is None:
                self._start(self._best())
        job.turn.wait()

    def release(self, job: Job) -> None:
        with self._guard:
            self._waiting.discard(job)
            if self._running is job:
                self._count_time(job)
            if self._running in (job, None):
                self._running = None
                self._start(self._next())

    def offer(self, job: Job) -> None:
        if not self._waiting and job.priority != Priority.IDLE:
            self._counted = time.perf_counter()
            return
        with self._guard:
            self._waiting.add(job)
            self._count_time(job)
            if self._best(may_decode=self._counted - self._since >= SLICE_SECONDS) is job:
                self._waiting.remove(job)
                return
            job.turn.clear()
            self._start(self._best())
        job.turn.wait()

    def _count_time(self, job: Job) -> None:
        """Long jobs earn time while they wait for short ones, and go first once they have earned a turn."""
        now = time.perf_counter()
        seconds, self._counted = now - self._counted, now
        if job.priority == Priority.LONG:
            self._long_turn = max(SLICE_SECONDS, seconds)
        if not {Priority.SHORT, Priority.LONG} <= {other.priority for other in self._open}:
            self._owed_to_long = 0
        elif job.priority == Priority.SHORT:
            self._owed_to_long += seconds / _SHORT_SHARE
        elif job.priority == Priority.LONG and self._owed_to_long > 0:
            self._owed_to_long -= seconds

    def _next(self) -> Job | None:
        best = self._best()
        if best and best.priority == Priority.DECODE and time.perf_counter() - best.waits_since < _GATHERING_SECONDS:
            other = self._best(may_decode=False)
            return other if other and other.priority == Priority.SHORT else best
        return best

    def _best(self, may_decode: bool = True) -> Job | None:
        is_idle = all(job.priority == Priority.IDLE for job in self._open)
        is_wanted = {self.holders.get(job.wanted) for job in self._waiting}

        def may_run(job: Job) -> bool:
            if job.priority == Priority.DECODE:
                return may_decode
            is_free = job.wanted not in self.holders and (job.priority != Priority.IDLE or is_idle or job in is_wanted)
            return is_free or job.cancellation.is_set()

        def rank(job: Job) -> tuple[float, int]:
            level: float = job.priority
            if job.priority == Priority.LONG and self._owed_to_long > (0 if job is self._running else self._long_turn):
                level = Priority.SHORT - 0.5
            elif job.priority > Priority.SHORT and len(self._waiting) > 1 and job.cancellation.is_set():
                level = Priority.SHORT + 0.5
            return level, job.tokens_left + job.tokens_after - job.age

        return min((job for job in self._open if job in self._waiting and may_run(job)), key=rank, default=None)

    def _start(self, job: Job | None) -> None:
        self._running, self._since = job, time.perf_counter()
        self._counted = self._since
        if job:
            self._waiting.remove(job)
            job.turn.set()
