"""Threads for the work that would block the event loop."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pflash.runtime.cancellation import Cancellation, CancelledError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Workers:
    """Each piece of work starts at once, on a thread of its own. --max-queue bounds their number."""

    def __init__(self, name: str, afterwards: Callable[[], None] = lambda: None) -> None:
        self._name, self._afterwards = name, afterwards
        # One thread each. From Python 3.12 on, a larger pool loses count of its idle threads, and keeps adding more.
        self._threads: list[ThreadPoolExecutor] = []
        self._idle: list[ThreadPoolExecutor] = []

    async def result(self, work: Callable[[Cancellation], T]) -> T:
        (result,) = [result async for result in self.results(lambda cancellation: [work(cancellation)])]
        return result

    async def results(self, work: Callable[[Cancellation], Iterable[T]]) -> AsyncGenerator[T, None]:
        """Closing the generator cancels the work."""
        loop, cancellation = asyncio.get_running_loop(), Cancellation()
        queue: asyncio.Queue[T | Exception | None] = asyncio.Queue()

        def run() -> None:
            outcome = None
            try:
                for result in work(cancellation):
                    loop.call_soon_threadsafe(queue.put_nowait, result)
            except CancelledError:
                log.info("a client left, and its request was stopped")
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the request's device memory
                outcome = error
            loop.call_soon_threadsafe(queue.put_nowait, outcome)
            self._afterwards()

        if not self._idle:
            self._threads.append(ThreadPoolExecutor(1, self._name))
            self._idle.append(self._threads[-1])
        thread = self._idle.pop()
        thread.submit(run).add_done_callback(lambda _: self._idle.append(thread))
        try:
            while (result := await queue.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            cancellation.set()

    async def close(self) -> None:
        for thread in self._threads:
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)
