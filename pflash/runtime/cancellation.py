"""Stopping work on another thread."""

import threading

POLL_SECONDS = 0.05  # how soon a waiting request notices that its client has left


class CancelledError(Exception):
    """Nobody is waiting for the result any more."""


class Cancellation(threading.Event):
    def check(self) -> None:
        if self.is_set():
            raise CancelledError
