"""The encoder as compression uses it: within a job of its device, and never twice for a recent text."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pflash.engine.scheduler import Job
from pflash.models.encoder.encoder import Encoder, Pieces, Vectors

_REMEMBERED_BYTES = 64 << 20  # the sentences of about 800,000 tokens
_ENTRY_BYTES = 250
_Key = tuple[str, bool]  # a text, and whether the adapter read it


class Order(NamedTuple):
    rows: NDArray[np.intp]  # of each text, among the new ones and then the found ones
    found: Vectors
    new: list[_Key]
    pieces: Pieces  # of the new ones
    adapted: bool


class Embedder:
    """Several jobs may use it at once."""

    def __init__(self, encoder: Encoder, remembered_bytes: int = _REMEMBERED_BYTES) -> None:
        self.encoder, self.width = encoder, encoder.width
        self._recent: OrderedDict[_Key, bytes] = OrderedDict()  # the oldest first
        self._unfiled: list[tuple[list[_Key], Vectors]] = []
        self._capacity, self._held, self._lock = remembered_bytes, 0, threading.Lock()

    def embed(self, texts: Sequence[str], job: Job, adapted: bool = False) -> Vectors:
        with job.aside():
            order = self.order(texts, adapted)
        return self.fill(order, job)

    def order(self, texts: Sequence[str], adapted: bool = False) -> Order:
        """The first half of `embed`, which needs no device."""
        self.file()
        found = self._recall(keys := [(text, adapted) for text in texts])
        new = [key for key in dict.fromkeys(keys) if key not in found]
        places = dict(zip([*new, *found], count()))
        rows = np.fromiter(map(places.__getitem__, keys), np.intp, len(keys))
        vectors = np.frombuffer(b"".join(found.values()), np.float32).reshape(-1, self.width)
        return Order(rows, vectors, new, self.encoder.cut([text for text, _ in new]), adapted)

    def fill(self, order: Order, job: Job) -> Vectors:
        vectors = self.encoder.read(order.pieces, order.adapted, job.pause_or_stop)
        with self._lock:
            self._unfiled.append((order.new, vectors))
        return (np.concatenate([vectors, order.found]) if len(order.found) else vectors).take(order.rows, 0)

    def file(self) -> None:
        """Puts what was read into the cache. That takes milliseconds, so it is left for later or for the next order."""
        with self._lock:
            while self._unfiled:
                keys, vectors = self._unfiled.pop(0)
                self._remember(dict(zip(keys, vectors.view(f"V{4 * self.width}").ravel().tolist(), strict=True)))

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()
            self._unfiled.clear()
            self._held = 0

    def _recall(self, keys: list[_Key]) -> dict[_Key, bytes]:
        with self._lock:
            found = {key: self._recent[key] for key in keys if key in self._recent}
            for key in found:
                self._recent.move_to_end(key)
        return found

    def _remember(self, made: dict[_Key, bytes]) -> None:
        """By hand, since a general cache would take a tenth of the time that a long prompt has."""
        self._held += self._size([key for key in made if key not in self._recent])
        self._recent.update(made)
        while self._held > self._capacity:
            self._held -= self._size([self._recent.popitem(last=False)[0]])

    def _size(self, keys: list[_Key]) -> int:
        return sum(text.__sizeof__() for text, _ in keys) + len(keys) * (4 * self.width + _ENTRY_BYTES)
