"""Ends the requests that are still running when the server will wait no longer."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from luce_server.failures import Failure


class Cutoff:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[Any] | None] = []  # one may stand several times
        self.is_due = False

    @contextmanager
    def as_failure(self) -> Iterator[None]:
        """What waits inside gets a 503, which it can still tell its client."""
        self._tasks.append(task := asyncio.current_task())
        try:
            yield
        except asyncio.CancelledError:
            if self.is_due:
                raise Failure.busy("the server shut down before the reply was finished") from None
            raise
        finally:
            self._tasks.remove(task)

    async def cut(self, _: web.Application) -> None:
        self.is_due = True
        for task in filter(None, set(self._tasks)):
            task.cancel()


CUTOFF = web.AppKey("cutoff", Cutoff)
