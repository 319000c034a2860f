"""Snapshots on disk. Each is a JSON list of block files, which are named by content, so turns share their KV pages.
If images have moved its rotary positions, pairs of a position and a lag follow the blocks."""

import hashlib
import json
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.limits import SLICE_BYTES
from pflash.engine.scheduler import Job, Scheduler
from pflash.engine.snapshot import Snapshot
from pflash.models.gguf_file import GgufFile
from pflash.models.tokenizer import Tokens
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk, Shelf

T = TypeVar("T")


class SavedSnapshots:
    def __init__(
        self, disk: Disk, model: GgufFile, layout: str, device: Device, scheduler: Scheduler, settings: Settings
    ) -> None:
        identity = f"{model.identity} {layout} {'gpu' if device.is_gpu else 'cpu'}"
        self._disk, self._scheduler, self._least_tokens = disk, scheduler, settings.disk_least_tokens
        weights = model.content_hash(settings.cache_dir), model.modified_ns
        self._lists, self._blocks = (Shelf(disk, kind, identity, *weights) for kind in ("snapshot", "block"))
        lengths = (name.partition("-")[0] for name in self._lists.names())
        self._lengths = frozenset(int(length) for length in lengths if length.isdecimal())  # replaced, never changed

    def longest(self, tokens: Tokens) -> int:
        return max((length for length, name in self._prefix_names(tokens) if self._lists.has(name)), default=0)

    def load(self, job: Job, tokens: Tokens, sequence: _native.Sequence) -> Snapshot | None:
        """Into an empty sequence. Others have the device while files are read and checked. After a failure, `longest`
        omits the snapshot."""
        sequence.start_restoring(len(tokens))  # first, before another job takes the room that was made for it
        with job.aside():
            listing = self._lists.read(name := _name(tokens))
        if listing is None:
            return None
        entries = json.loads(bytes(listing))
        blocks = [entry for entry in entries if isinstance(entry, str)]
        sequence.lags = dict(entries[len(blocks) :])
        for index, block in zip(range(sequence.block_count), blocks, strict=True):
            with job.aside():
                job.cancellation.check()
                data = self._blocks.read(block)
            if data is None or len(data) != sequence.block_bytes(index):
                self._lists.ignore(name, "one of its blocks is damaged or gone")
                return None
            for start, piece in _slices(np.frombuffer(data, np.uint8)):
                sequence.write_block(index, start, piece)
                job.pause()
        with job.aside():
            self._touch(name, blocks)
        return Snapshot(tokens.copy(), sequence.fork(), saved_pages=blocks[: len(tokens) // _native.PAGE_TOKENS])

    def save_later(self, snapshot: Snapshot) -> None:
        """One that leaves the cache before it is written is not saved, so a slow disk holds no device memory."""
        if len(snapshot.tokens) >= self._least_tokens:
            reference = weakref.ref(snapshot)
            self._disk.in_background(lambda: self._save(reference))

    def _save(self, reference: Callable[[], Snapshot | None]) -> None:
        def with_snapshot(use: Callable[[Snapshot], T]) -> T | None:
            with self._scheduler.job():
                return None if (snapshot := reference()) is None else use(snapshot)

        def read_block(index: int) -> NDArray[np.uint8] | None:
            data = np.empty(sizes[index], np.uint8)
            is_whole = all(with_snapshot(partial(_read_slice, index, *piece)) for piece in _slices(data))
            return data if is_whole else None

        facts = with_snapshot(
            lambda it: (
                it.tokens,
                it.saved_pages,
                [it.sequence.block_bytes(index) for index in range(it.sequence.block_count)],
                it.sequence.lags,
            )
        )
        if facts is None or sum(facts[2]) > self._disk.budget_bytes:
            return
        tokens, known, sizes, lags = facts
        blocks = []
        for index in range(len(sizes)):
            if self._disk.abandoned.is_set():
                return
            if index < len(known) and self._blocks.has(known[index]):
                blocks.append(known[index])
            elif (data := read_block(index)) is not None:
                blocks.append(self._blocks.write(data.data))
            else:
                return
        with_snapshot(lambda it: setattr(it, "saved_pages", blocks[: len(tokens) // _native.PAGE_TOKENS]))
        self._touch(self._lists.write(json.dumps([*blocks, *lags.items()]).encode(), _name(tokens)), blocks)
        self._lengths |= {len(tokens)}

    def _touch(self, name: str, blocks: list[str]) -> None:
        """So a list is dropped before its blocks, and a late page before the early ones that others share."""
        self._lists.touch(name)
        for block in reversed(blocks):
            self._blocks.touch(block)

    def _prefix_names(self, tokens: Tokens) -> Iterator[tuple[int, str]]:
        digest, done = hashlib.sha256(), 0
        for length in sorted(length for length in self._lengths if length <= len(tokens)):
            digest.update(tokens[done:length].tobytes())
            done = length
            yield length, f"{length}-{digest.hexdigest()}"


def _slices(block: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    return ((start, block[start : start + SLICE_BYTES]) for start in range(0, len(block), SLICE_BYTES))


def _read_slice(index: int, start: int, into: NDArray[np.uint8], snapshot: Snapshot) -> bool:
    snapshot.sequence.read_block(index, start, into)
    return True


def _name(tokens: Tokens) -> str:
    return f"{len(tokens)}-{hashlib.sha256(tokens.tobytes()).hexdigest()}"
