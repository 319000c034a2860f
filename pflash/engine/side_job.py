"""A part of a job that runs on a thread of its own, so that one can have the device while the other is on the host."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from pflash.engine.scheduler import Job
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

T = TypeVar("T")


class SideJob(Generic[T]):
    """It gives way to the main job until that waits for it, and then takes its rank. Closing it stops it."""

    def __init__(self, main: Job, work: Callable[[Job], T]) -> None:
        self._main, self._work, self._stop = main, work, Cancellation()
        self._thread, self._tokens_left = ThreadPoolExecutor(1, "side job"), main.tokens + 1
        self._future: Future[T] | None = None
        self._job: Job | None = None

    def start(self) -> Future[T]:
        self._future = self._future or self._thread.submit(self._run)
        return self._future

    def result(self) -> T:
        self._hurry()
        if not (future := self.start()).done():
            with self._main.aside():
                while not wait([future], POLL_SECONDS).done:
                    self._main.cancellation.check()
        return future.result()

    def close(self) -> None:
        self._stop.set()
        if self._future and not self._future.done():
            self._hurry()
            with self._main.aside():
                wait([self._future])
        self._thread.shutdown()

    def _hurry(self) -> None:
        self._tokens_left = self._main.tokens_left
        if self._job:
            self._job.tokens_left = self._tokens_left

    def _run(self) -> T:
        with self._main.scheduler.job(self._main.priority, cancellation=self._stop) as job:
            self._job = job
            job.tokens_left, job.tokens_after, job.age = self._tokens_left, self._main.tokens_after, self._main.age
            return self._work(job)
