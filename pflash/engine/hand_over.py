"""Passes an error from the decode thread to a request's. A traceback holds frames, and they hold device memory, so none
may come along or be caught in a cycle: the garbage collector runs too seldom."""

import logging
from queue import SimpleQueue
from typing import TypeVar

from pflash._native import NativeError
from pflash.errors import PflashError
from pflash.runtime.cancellation import CancelledError

log = logging.getLogger(__name__)

T = TypeVar("T")


def without_frames(error: Exception) -> Exception:
    if error.__traceback__ and not isinstance(error, CancelledError | PflashError | NativeError):
        log.error("decoding failed", exc_info=error)
    error.__context__ = None
    return error.with_traceback(None)


def received(queue: SimpleQueue[T | Exception]) -> T:
    """Waits for the next item, and raises it if it is an error."""
    item = queue.get()
    try:
        if isinstance(item, Exception):
            raise item
        return item
    finally:
        del item
