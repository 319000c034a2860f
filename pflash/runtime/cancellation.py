"""Stopping work on another thread."""

import threading


class CancelledError(Exception):
    """Nobody is waiting for the result any more."""


class Cancellation(threading.Event):
    def check(self) -> None:
        if self.is_set():
            raise CancelledError
