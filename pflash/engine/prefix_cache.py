"""Snapshots of the target, so that a prompt pays only for what is new in it."""

import numpy as np

from pflash import _native
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.scheduler import Job
from pflash.engine.snapshot import Snapshot
from pflash.models.tokenizer import Tokens, shared_length

_WHOLE_PROMPTS = 2  # they serve only an identical request, so few are worth a slot
_BYTES_SPILLED_PER_TOKEN = (
    256 << 10
)  # a GPU reads a token again in the time that it takes to move this much to the host


class PrefixCache:
    def __init__(
        self,
        decoder: _native.Decoder,
        slots: int = 0,
        max_bytes: int = 0,
        device_states: int = 0,
        saved: SavedSnapshots | None = None,
        is_on_gpu: bool = False,
    ) -> None:
        self._decoder, self._slots, self._max_bytes, self._saved = decoder, slots, max_bytes, saved
        self._device_states = device_states
        self._least_spilled_tokens = decoder.recurrent_bytes // _BYTES_SPILLED_PER_TOKEN if is_on_gpu else 0
        self._snapshots: list[Snapshot] = []  # the least recently used first

    def __len__(self) -> int:
        return len(self._snapshots)

    @property
    def bytes_held(self) -> int:
        return _native.bytes_held([snapshot.sequence for snapshot in self._snapshots])

    def restorable(self, tokens: Tokens) -> int:
        return max(self.longest_in_memory(tokens)[1], self.longest_on_disk(tokens))

    def whole_prompt(self, tokens: Tokens) -> Snapshot | None:
        return next((s for s in self._snapshots if s.logits is not None and np.array_equal(s.tokens, tokens)), None)

    def longest_in_memory(self, tokens: Tokens) -> tuple[Snapshot | None, int]:
        """Attention can go on from any prefix of a snapshot; recurrent blocks only from its end."""
        best: tuple[Snapshot | None, int] = None, 0
        for snapshot in reversed(self._snapshots):
            shared = shared_length(snapshot.tokens, tokens) if snapshot.logits is None else 0
            if shared > best[1] and (shared == len(snapshot.tokens) or not self._decoder.recurrent_bytes):
                best = snapshot, shared
        return best

    def longest_on_disk(self, tokens: Tokens) -> int:
        return self._saved.longest(tokens) if self._saved else 0

    def load(self, job: Job, tokens: Tokens) -> Snapshot | None:
        snapshot = self._saved.load(job, tokens, self._decoder) if self._saved else None
        if snapshot:
            self.use(snapshot)
        return snapshot

    def add(self, snapshot: Snapshot) -> None:
        self.use(snapshot)
        if self._saved and snapshot.logits is None:
            self._saved.save_later(snapshot)

    def use(self, snapshot: Snapshot) -> None:
        snapshots = [other for other in self._snapshots if other is not snapshot] + [snapshot]
        superseded = [other for other in snapshots if other.logits is not None][:-_WHOLE_PROMPTS]
        self._snapshots = [other for other in snapshots if other not in superseded]
        while len(self) > self._slots or self.bytes_held > self._max_bytes:
            # A whole prompt is cheap to rebuild from the snapshot just before it, so it must not push that one out.
            del self._snapshots[-1 if len(self) <= 2 and self._snapshots[-1].logits is not None else 0]
        self.spill_states(self._device_states)

    def keep_warm(self, tokens: Tokens) -> None:
        for snapshot in self._snapshots:
            if snapshot.logits is None and np.array_equal(snapshot.tokens, tokens):
                return self.use(snapshot)

    def shrink_to(self, pages: int) -> None:
        """Drops snapshots until the decoder's sequences, cached or not, have no more pages than that."""
        while self._snapshots and self._decoder.pages_in_use > pages:
            self._snapshots = self._snapshots[1:]

    def spill_states(self, keeping: int) -> None:
        """Of the older snapshots, those that are quicker to make again are dropped."""
        count = max(0, len(self) - keeping)
        older = [snapshot for snapshot in self._snapshots[:count] if len(snapshot.tokens) >= self._least_spilled_tokens]
        self._snapshots = older + self._snapshots[count:]
        for snapshot in older:
            snapshot.sequence.spill()

    def clear(self) -> None:
        self._snapshots = []
