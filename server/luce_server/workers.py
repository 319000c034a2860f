"""Threads for the work that would block the event loop."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pflash.runtime.cancellation import Cancellation, CancelledError

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Outbox:
    """Takes items from any thread to the queues of one loop. Waking the loop for each token of each reply would make
    every thread wait for Python's lock twice as often."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._is_due = loop, False
        self._items = deque[tuple[asyncio.Queue[Any], object]]()

    def send(self, queue: asyncio.Queue[T], item: T) -> None:
        self._items.append((queue, item))
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        for _ in range(len(self._items)):
            queue, item = self._items.popleft()
            queue.put_nowait(item)


class Workers:
    """Each piece of work starts at once, on a thread of its own. --max-queue bounds their number."""

    def __init__(self, name: str, afterwards: Callable[[], None] = lambda: None) -> None:
        self._name, self._afterwards = name, afterwards
        # One thread each. From Python 3.12 on, a larger pool loses count of its idle threads, and keeps adding more.
        self._threads: list[ThreadPoolExecutor] = []
        self._idle: list[ThreadPoolExecutor] = []
        self._outbox: _Outbox | None = None

    async def result(self, work: Callable[[Cancellation], T]) -> T:
        (result,) = [result async for result in self.results(lambda cancellation: [work(cancellation)])]
        return result

    async def results(self, work: Callable[[Cancellation], Iterable[T]]) -> AsyncGenerator[T, None]:
        """Closing the generator cancels the work."""
        loop, cancellation = asyncio.get_running_loop(), Cancellation()
        queue: asyncio.Queue[T | Exception | None] = asyncio.Queue()
        outbox = self._outbox = self._outbox if self._outbox and self._outbox.loop is loop else _Outbox(loop)

        def run() -> None:
            outcome = None
            try:
                for result in work(cancellation):
                    outbox.send(queue, result)
            except CancelledError:
                log.info("a client left, and its request was stopped")
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the request's device memory
                outcome = error
            outbox.send(queue, outcome)
            try:
                self._afterwards()
            except Exception:  # nobody reads this thread's result
                log.exception("tidying after a request failed")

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
