"""Gives requests their places and KV pages, so that none fails midway.

A request says how many pages it may come to need, and takes them in steps. A step is granted only if all who run can
still finish, one after another (the banker's algorithm). So a short request can use what a long one has not reached.

Together they may take more than the pool has. When it runs dry, the youngest of those that wait for pages moves its own
to the host, until there is room again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

_PATIENCE = 8  # later requests that may start before one that waits


class Reservation:
    def __init__(self, pool: "Reservations", pages: int, at_once: int, tokens: int, cancellation: Cancellation) -> None:
        """`tokens` are those left to prefill. A long prompt starts with no pages `at_once`."""
        self.pages, self.tokens, self.is_long = pages, tokens, at_once == 0
        self.taken, self.wanted = 0, at_once
        self.overtaken, self.is_granted = 0, threading.Event()
        self.must_spill = self.is_spilled = False
        self._pool, self._cancellation = pool, cancellation

    def take(self, pages: int) -> bool:
        """That many in all, if they can be had now."""
        return pages <= self.taken or self._pool.ask(self, pages, waits=False)

    def wait_for(self, pages: int, spill: Callable[[], None] = lambda: None) -> None:
        """`spill` moves what it has to the host. The caller then has to bring that back."""
        self._pool.ask(self, pages, waits=True)
        while not self.is_granted.wait(POLL_SECONDS):
            self._cancellation.check()
            if self.must_spill:
                spill()
                self._pool.note_spilled(self)
        self._cancellation.check()


class Reservations:
    def __init__(self, pages: int, parallel: int, spilled_pages: int = 0) -> None:
        self._pages, self._spilled_pages, self._parallel = pages, spilled_pages, parallel
        self._guard = threading.Lock()
        self._running: list[Reservation] = []  # the oldest first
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
            self._make_way()
            return reservation.is_granted.is_set()

    def note_spilled(self, reservation: Reservation) -> None:
        with self._guard:
            reservation.must_spill, reservation.is_spilled = False, True
            self._grant()
            self._make_way()

    def remove(self, reservation: Reservation) -> None:
        with self._guard:
            for group in (self._running, self._waiting):
                group[:] = [other for other in group if other is not reservation]
            self._grant()
            self._make_way()

    def _grant(self) -> None:
        """The least work first, unless an earlier request has been overtaken too often."""
        while chosen := min(filter(self._may_go, self._waiting), key=lambda it: it.tokens, default=None):
            if chosen not in self._running:
                for earlier in self._passed_by(chosen):
                    earlier.overtaken += 1
                self._running.append(chosen)
            self._waiting.remove(chosen)
            chosen.taken, chosen.overtaken, chosen.is_spilled = chosen.wanted, 0, False
            chosen.is_granted.set()

    def _make_way(self) -> None:
        """For one that lacks nothing but room on the device. A spilled one waits while any other uses its pages."""
        first = self._first_in_line()
        stuck = [it for it in self._running if it in self._waiting]
        is_active = any(it.taken and it not in stuck for it in self._running)
        if not first or any(it.must_spill for it in stuck) or (first.is_spilled and is_active):
            return
        if others := [it for it in stuck if it is not first and it.taken and not it.is_spilled]:
            others[-1].must_spill = True

    def _first_in_line(self) -> Reservation | None:
        able = [it for it in self._running if it in self._waiting and not it.must_spill and self._is_safe(it)]
        return min(able, key=lambda it: it.is_spilled, default=None)

    def _may_go(self, it: Reservation) -> bool:
        on_device = sum(other.taken for other in self._running if other is not it and not other.is_spilled)
        if it.must_spill or on_device + it.wanted > self._pages:
            return False
        if it.is_spilled and it is not self._first_in_line():
            return False
        if it not in self._running:
            # The place beyond `parallel` keeps either kind from shutting out the other.
            alike = sum(other.is_long == it.is_long for other in self._running)
            if alike >= self._parallel or len(self._running) > self._parallel:
                return False
            if any(other.overtaken >= _PATIENCE for other in self._passed_by(it)):
                return False
        return self._is_safe(it)

    def _is_safe(self, it: Reservation) -> bool:
        claims = [(other.pages - other.taken, other.taken) for other in self._running if other is not it]
        claims.append((it.pages - it.wanted, it.wanted))
        free = self._pages + self._spilled_pages - sum(taken for _, taken in claims)
        for lacking, taken in sorted(claims):
            if lacking > free:
                return False
            free += taken
        return True

    def _passed_by(self, it: Reservation) -> list[Reservation]:
        """Those that would be kept waiting if it started. A short request delays only long ones that are under way."""
        earlier = self._waiting[: self._waiting.index(it)]
        return [other for other in earlier if it.is_long or not other.is_long or other in self._running]
