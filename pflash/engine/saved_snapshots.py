"""Snapshots on disk. Each is a JSON list of block files, which are named by content, so turns share their KV pages."""

import hashlib
import json
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from pflash import _native
from pflash.disk import Disk, Shelf
from pflash.engine.snapshot import Snapshot
from pflash.models.devices import Device
from pflash.models.tokenizer import Tokens


class SavedSnapshots:
    def __init__(self, disk: Disk, model_identity: str, device: Device, least_tokens: int) -> None:
        identity = f"{model_identity} {'gpu' if device.is_gpu else 'cpu'}"
        self._disk, self._device, self._least_tokens = disk, device, least_tokens
        self._lists, self._blocks = Shelf(disk, "snapshot", identity), Shelf(disk, "block", identity)
        lengths = (name.partition("-")[0] for name in self._lists.names())
        self._lengths = frozenset(int(length) for length in lengths if length.isdecimal())  # replaced, never changed

    def longest(self, tokens: Tokens) -> int:
        return max((length for length, name in self._prefix_names(tokens) if self._lists.has(name)), default=0)

    def load(self, tokens: Tokens, decoder: _native.Decoder) -> Snapshot | None:
        """After a failure, `longest` no longer offers that snapshot."""
        name = _name(tokens)
        if (listing := self._lists.read(name)) is None:
            return None
        sequence = decoder.new_sequence()
        sequence.start_restoring(len(tokens))
        blocks = json.loads(bytes(listing))
        for index, block in zip(range(sequence.block_count), blocks, strict=True):
            if (data := self._blocks.read(block)) is None:
                self._lists.ignore(name, "one of its blocks is damaged or gone")
                return None
            sequence.write_block(index, np.frombuffer(data, np.uint8))
        self._touch(name, blocks)
        return Snapshot(tokens.copy(), sequence, saved_pages=blocks[: len(tokens) // _native.PAGE_TOKENS])

    def save_later(self, snapshot: Snapshot) -> None:
        """One that leaves the cache before its turn comes is not saved, so a slow disk holds no device memory."""
        if len(snapshot.tokens) >= self._least_tokens:
            reference = weakref.ref(snapshot)
            self._disk.in_background(lambda: self._save(reference))

    def _save(self, reference: Callable[[], Snapshot | None]) -> None:
        with self._device.lock:  # waits for the request to end
            snapshot = reference()
            if snapshot is None or _native.bytes_held([snapshot.sequence]) > self._disk.budget_bytes:
                return
            count = snapshot.sequence.block_count
        blocks = []
        for index in range(count):
            if self._disk.abandoned.is_set():
                return
            if index < len(snapshot.saved_pages) and self._blocks.has(snapshot.saved_pages[index]):
                blocks.append(snapshot.saved_pages[index])
                continue
            with self._device.lock:
                data = snapshot.sequence.read_block(index)
            blocks.append(self._blocks.write(data.data))
        snapshot.saved_pages = blocks[: len(snapshot.tokens) // _native.PAGE_TOKENS]
        self._touch(self._lists.write(json.dumps(blocks).encode(), _name(snapshot.tokens)), blocks)
        self._lengths |= {len(snapshot.tokens)}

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


def _name(tokens: Tokens) -> str:
    return f"{len(tokens)}-{hashlib.sha256(tokens.tobytes()).hexdigest()}"
