"""Lets a request start only when it is sure to find a place and KV pages to its end.

A request whose prefill is short takes all its pages at once. A long one is promised them, and takes them as it goes;
until then short ones may use them. Those end and give them back, so nobody waits in a circle.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pflash.engine.limits import SHORT_TOKENS
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

_PATIENCE = 8  # later requests that may start before one that waits


class Reservation:
    def __init__(self, pool: "Reservations", pages: int, new_tokens: int, cancellation: Cancellation) -> None:
        self.pages, self.new_tokens, self.is_long = pages, new_tokens, new_tokens > SHORT_TOKENS
        self.taken, self.wanted = 0, 0 if self.is_long else pages
        self.overtaken, self.is_granted = 0, threading.Event()
        self._pool, self._cancellation = pool, cancellation

    def ask_for(self, pages: int) -> bool:
        """That many in all. If they are not there at once, `wait` for them."""
        if (pages := min(pages, self.pages)) > self.taken:
            self.wanted = pages
            self._pool.enqueue(self)
        return self.is_granted.is_set()

    def wait(self) -> None:
        while not self.is_granted.wait(POLL_SECONDS):
            self._cancellation.check()
        self._cancellation.check()


class Reservations:
    def __init__(self, pages: int, parallel: int) -> None:
        self._pages, self._parallel, self._guard = pages, parallel, threading.Lock()
        self._running: list[Reservation] = []
        self._waiting: list[Reservation] = []  # to start, or for more pages; the oldest first

    @contextmanager
    def reserved(self, pages: int, new_tokens: int, cancellation: Cancellation) -> Iterator[Reservation]:
        self.enqueue(reservation := Reservation(self, pages, new_tokens, cancellation))
        try:
            reservation.wait()
            yield reservation
        finally:
            self.remove(reservation)

    def enqueue(self, reservation: Reservation) -> None:
        with self._guard:
            reservation.is_granted.clear()
            self._waiting.append(reservation)
            self._grant()

    def remove(self, reservation: Reservation) -> None:
        with self._guard:
            for group in (self._running, self._waiting):
                group[:] = [other for other in group if other is not reservation]
            self._grant()

    def _grant(self) -> None:
        """The least work first, unless an earlier request has been overtaken too often."""
        while chosen := min(filter(self._may_go, self._waiting), key=lambda it: it.new_tokens, default=None):
            for earlier in self._passed_by(chosen):
                earlier.overtaken += 1
            self._waiting.remove(chosen)
            if chosen not in self._running:
                self._running.append(chosen)
            chosen.taken, chosen.overtaken = chosen.wanted, 0
            chosen.is_granted.set()

    def _may_go(self, it: Reservation) -> bool:
        if sum(other.taken for other in self._running) + it.wanted - it.taken > self._pages:
            return False
        if it in self._running:
            return True
        # The place beyond `parallel` keeps either kind from shutting out the other.
        alike = [other for other in self._running if other.is_long == it.is_long]
        has_place = len(alike) < self._parallel and len(self._running) <= self._parallel
        is_promised = sum(other.pages for other in alike) + it.pages <= self._pages
        return has_place and is_promised and all(other.overtaken < _PATIENCE for other in self._passed_by(it))

    def _passed_by(self, it: Reservation) -> list[Reservation]:
        """Those that would be kept waiting if it started. A short request delays only long ones that are under way."""
        earlier = [] if it in self._running else self._waiting[: self._waiting.index(it)]
        return [other for other in earlier if it.is_long or not other.is_long or other in self._running]
