"""Keeps free the KV pages that running sequences are allowed to grow into."""

import weakref
from collections.abc import Callable

from pflash import _native
from pflash.engine.limits import SLICE_BYTES, SPARE_PAGES, Limits, pages_for
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.reservations import Reservation
from pflash.engine.scheduler import Job, Scheduler


class Promises:
    def __init__(
        self,
        decoder: _native.Decoder,
        limits: Limits,
        scheduler: Scheduler,
        cache: PrefixCache,
        stop_idling: Callable[[], None],
    ) -> None:
        self._decoder, self._limits, self._scheduler, self._cache = decoder, limits, scheduler, cache
        self._stop_idling = stop_idling
        self._allowed_lengths = weakref.WeakKeyDictionary[_native.Sequence, int]()

    def allowed_length(self, sequence: _native.Sequence) -> int:
        return self._allowed_lengths[sequence]

    def allow(self, job: Job, reservation: Reservation | None, sequence: _native.Sequence, length: int) -> None:
        """Waits until the sequence may grow that long. Meanwhile it may have to leave its pages to others."""

        def spill() -> None:
            with self._scheduler.job() as moving:
                while not sequence.spill(pages_too=True, most_bytes=SLICE_BYTES):
                    moving.pause()
                self._allowed_lengths.pop(sequence, None)

        if reservation and not reservation.take(with_spares(length)):
            with job.aside():
                reservation.wait_for(with_spares(length), spill)
        self.promise(sequence, length)
        while not sequence.bring_back(SLICE_BYTES):
            job.pause()

    def promise(self, sequence: _native.Sequence, length: int) -> None:
        """Frees the pages that the sequence needs in order to grow that long."""
        self._allowed_lengths[sequence] = length
        self.make_room(sequence.length * sequence.is_on_host)

    def make_room(self, tokens: int) -> None:
        """For that many, and for all that the running requests are allowed to add."""
        if self._decoder.pages_in_use > self.pages_for_idling() - pages_for(tokens):
            self._stop_idling()
        self._cache.shrink_to(self._unpromised_pages() - pages_for(tokens))

    def _unpromised_pages(self) -> int:
        growth = (with_spares(most - sequence.length) for sequence, most in self._allowed_lengths.items())
        return self._limits.pages - sum(growth)

    def pages_for_idling(self) -> int:
        """None once the places are taken, for the plan has a recurrent state only for each of those."""
        return self._unpromised_pages() if len(self._allowed_lengths) < self._limits.parallel else -1


def with_spares(tokens: int) -> int:
    """The pages of a request that has so many tokens."""
    return pages_for(tokens) + SPARE_PAGES
