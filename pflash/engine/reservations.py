"""Gives requests their places and KV pages, so that none fails midway.

A request says how many pages it may come to need, and takes them in steps. A step is granted only if all who run can
still finish, one after another (the banker's algorithm). So a short request can use what a long one has not reached.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

_PATIENCE = 8  # later requests that may start before one that waits


class Reservation:
    def __init__(self, pool: "Reservations", pages: int, at_once: int, tokens: int, cancellation: Cancellation) -> None:
        """`tokens` are those left to prefill. A long prompt starts with no pages `at_once`."""
        self.pages, self.tokens, self.is_long = pages, tokens, at_once == 0
        self.taken, self.wanted = 0, at_once
        self.overtaken, self.is_granted = 0, threading.Event()
        self._pool, self._cancellation = pool, cancellation

    def take(self, pages: int) -> bool:
        """That many in all, if they can be had now."""
        return pages <= self.taken or self._pool.ask(self, pages, waits=False)

    def wait_for(self, pages: int) -> None:
        self._pool.ask(self, pages, waits=True)
        while not self.is_granted.wait(POLL_SECONDS):
            self._cancellation.check()
        self._cancellation.check()


class Reservations:
    def __init__(self, pages: int, parallel: int) -> None:
        self._pages, self._parallel, self._guard = pages, parallel, threading.Lock()
        self._running: list[Reservation] = []
        self._waiting: list[Reservation] = []  # to start, or for more pages; the oldest first

    @contextmanager
    def reserved(self, pages: int, at_once: int, tokens: int, cancellation: Cancellation) -> Iterator[Reservation]:
        reservation = Reservation(self, pages, at_once, tokens, cancellation)
        try:
            reservation.wait_for(at_once)
            yield reservation
        finally:
            self.remove(reservation)

    def ask(self, reservation: Reservation, pages: int, waits: bool) -> bool:
        with self._guard:
            reservation.wanted = min(pages, reservation.pages)
            reservation.is_granted.clear()
            self._waiting.append(reservation)
            self._grant()
            if not (waits or reservation.is_granted.is_set()):
                self._waiting.remove(reservation)
            return reservation.is_granted.is_set()

    def remove(self, reservation: Reservation) -> None:
        with self._guard:
            for group in (self._running, self._waiting):
                group[:] = [other for other in group if other is not reservation]
            self._grant()

    def _grant(self) -> None:
        """The least work first, unless an earlier request has been overtaken too often."""
        while chosen := min(filter(self._may_go, self._waiting), key=lambda it: it.tokens, default=None):
            if chosen not in self._running:
                for earlier in self._passed_by(chosen):
                    earlier.overtaken += 1
                self._running.append(chosen)
            self._waiting.remove(chosen)
            chosen.taken, chosen.overtaken = chosen.wanted, 0
            chosen.is_granted.set()

    def _may_go(self, it: Reservation) -> bool:
        if it not in self._running:
            # The place beyond `parallel` keeps either kind from shutting out the other.
            alike = sum(other.is_long == it.is_long for other in self._running)
            if alike >= self._parallel or len(self._running) > self._parallel:
                return False
            if any(other.overtaken >= _PATIENCE for other in self._passed_by(it)):
                return False
        claims = [(other.pages - other.taken, other.taken) for other in self._running if other is not it]
        claims.append((it.pages - it.wanted, it.wanted))
        free = self._pages - sum(taken for _, taken in claims)
        for lacking, taken in sorted(claims):
            if lacking > free:
                return False
            free += taken
        return True

    def _passed_by(self, it: Reservation) -> list[Reservation]:
        """Those that would be kept waiting if it started. A short request delays only long ones that are under way."""
        earlier = self._waiting[: self._waiting.index(it)]
        return [other for other in earlier if it.is_long or not other.is_long or other in self._running]
