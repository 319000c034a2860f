"""Lets requests start only when the KV pool can hold them to their end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pflash.runtime.cancellation import Cancellation
from pflash.runtime.fair_lock import POLL_SECONDS, FairLock


class Admission:
    def __init__(self, pages: int) -> None:
        self._free, self._returned, self._line = pages, threading.Condition(), FairLock()

    @contextmanager
    def reserved(self, pages: int, cancellation: Cancellation) -> Iterator[None]:
        """In order of arrival, so that small requests cannot starve a large one."""
        with self._line.unless(cancellation), self._returned:
            while pages > self._free:
                self._returned.wait(POLL_SECONDS)
                cancellation.check()
            self._free -= pages
        try:
            yield
        finally:
            with self._returned:
                self._free += pages
                self._returned.notify_all()
