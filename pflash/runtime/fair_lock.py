"""A lock that threads get in the order in which they asked."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pflash.runtime.cancellation import Cancellation

POLL_SECONDS = 0.02  # how soon a waiting request notices that its client has left
_SLICE_SECONDS = 0.03


class FairLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()  # the holder first
        self._since = 0.0

    def __enter__(self) -> None:
        self._acquire(None)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._line.popleft()
            self._changed.notify_all()

    @contextmanager
    def unless(self, cancellation: Cancellation) -> Iterator[None]:
        """Gives up waiting if the work is cancelled."""
        self._acquire(cancellation.check)
        try:
            yield
        finally:
            self.__exit__()

    @contextmanager
    def released(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self._acquire(None)

    @property
    def is_held(self) -> bool:
        return bool(self._line)

    def share(self) -> None:
        """Long work calls this where it can stop. Once it has had a slice of time, those who wait go first."""
        if len(self._line) > 1 and time.perf_counter() - self._since >= _SLICE_SECONDS:
            with self.released():
                pass

    def _acquire(self, check: Callable[[], None] | None) -> None:
        with self._changed:
            self._line.append(place := object())
            try:
                while self._line[0] is not place:
                    self._changed.wait(POLL_SECONDS if check else None)
                    if check:
                        check()
            except BaseException:
                self._line.remove(place)
                self._changed.notify_all()
                raise
            self._since = time.perf_counter()
