"""Snapshots of the target, so that a prompt pays only for what is new in it."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from pflash import _native
from pflash.engine.limits import SLICE_BYTES, most_snapshots, pages_for
from pflash.engine.saved_snapshots import SavedSnapshots
from pflash.engine.scheduler import Job
from pflash.engine.snapshot import Snapshot
from pflash.models.tokenizer import Tokens, shared_length
from pflash.prompt.images import outside_embeddings

LIVE_SECONDS = 300  # after its latest request, a conversation counts as live for this long
_WHOLE_PROMPTS = 2  # they serve only an identical request, so few are worth a slot
_BYTES_SPILLED_PER_TOKEN = 256 << 10  # a GPU reads a token in the time that it takes to move this much to the host
_SLOW_TO_SPILL = 256 << 20  # a larger state takes over a tenth of a second to move


class PrefixCache:
    def __init__(
        self,
        decoder: _native.Decoder,
        slots: int = 0,
        max_bytes: int = 0,
        device_states: int = 0,
        saved: SavedSnapshots | None = None,
        is_on_gpu: bool = False,
        spilled_bytes: int = sys.maxsize,
    ) -> None:
        self._decoder, self._slots, self._max_bytes, self._saved = decoder, slots, max_bytes, saved
        self._device_states, self._host_states = device_states, spilled_bytes // max(1, decoder.recurrent_bytes)
        self._least_spilled_tokens = decoder.recurrent_bytes // _BYTES_SPILLED_PER_TOKEN if is_on_gpu else 0
        self._is_on_gpu, self._expected = is_on_gpu, list[int]()  # how many states each job is about to add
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
            shared = outside_embeddings(
                tokens, shared_length(snapshot.tokens, tokens) if snapshot.logits is None else 0
            )
            if shared > best[1] and (shared == len(snapshot.tokens) or not self._decoder.recurrent_bytes):
                best = snapshot, shared
        return best

    def longest_on_disk(self, tokens: Tokens) -> int:
        return self._saved.longest(tokens) if self._saved else 0

    def read_saved(self, job: Job, tokens: Tokens, into: _native.Sequence) -> Snapshot | None:
        return self._saved.load(job, tokens, into) if self._saved else None

    def add(self, snapshot: Snapshot) -> None:
        self.use(snapshot)
        self.save(snapshot)

    def add_ahead(self, snapshot: Snapshot, since: float, origin: Snapshot | None = None) -> None:
        """These have slots of their own, as many again, so that none takes a request's."""
        snapshot.is_ahead = True
        if origin and origin.is_passing and _begins(snapshot.tokens, origin.tokens):
            self._drop(origin)
        if len(ahead := self._ahead()) >= self._slots and ahead:
            self._drop(ahead[0])
        self.use(snapshot, since)

    def save(self, snapshot: Snapshot) -> None:
        if self._saved and snapshot.logits is None:
            self._saved.save_later(snapshot)

    def save_passing(self) -> None:
        for snapshot in self._snapshots:
            if snapshot.is_passing:
                self.save(snapshot)

    def use(self, snapshot: Snapshot, when: float | None = None) -> None:
        snapshot.used = time.monotonic() if when is None else when
        snapshots = [other for other in self._snapshots if other is not snapshot] + [snapshot]
        superseded = [other for other in snapshots if other.logits is not None][:-_WHOLE_PROMPTS]
        self._snapshots = [other for other in snapshots if other not in superseded]
        while True:
            asked = [other for other in self._snapshots if not other.is_ahead]
            if len(asked) <= self._slots and self.bytes_held <= self._max_bytes:
                break
            if len(asked) <= self._slots and len(asked) < len(self):
                self._drop(self._least_needed())
            else:
                # A whole prompt is cheap to rebuild from the snapshot just before it, so it must not push that one out.
                self._drop(asked[-1 if len(asked) <= 2 and asked[-1].logits is not None else 0])
        self._fit_states()

    def keep_warm(self, prefixes: Iterable[Tokens]) -> None:
        """Marks the snapshots at a request's boundaries as used, all at one time."""
        now = time.monotonic()
        for tokens in prefixes:
            for snapshot in self._snapshots:
                if snapshot.logits is None and np.array_equal(snapshot.tokens, tokens):
                    snapshot.is_ahead = snapshot.is_passing = False
                    self.use(snapshot, now)
                    break

    def shrink_to(self, pages: int) -> None:
        """Drops snapshots until the decoder's sequences, cached or not, have no more pages than that."""
        while self._snapshots and self._decoder.pages_in_use > pages:
            self._drop(self._least_needed())

    def make_room_ahead(
        self, sequence: _native.Sequence, tokens: Tokens, forks: int, since: float, most_pages: int
    ) -> bool:
        """For the sequence to grow into those tokens, and leave that many forks behind. Of the snapshots last used
        before `since`, it may drop those that no live conversation needs. It drops none if that is not enough."""
        state, page = self._decoder.recurrent_bytes, self._decoder.kv_bytes_per_token * _native.PAGE_TOKENS
        new_pages = pages_for(len(tokens)) - pages_for(sequence.length) + forks  # each keeps a partly filled one
        new_bytes = new_pages * page + forks * state

        def fits(pages: int, held_bytes: int) -> bool:
            return pages + new_pages <= most_pages and held_bytes + new_bytes <= self._max_bytes

        def is_spare(it: Snapshot) -> bool:
            is_origin = len(it.tokens) <= 2 * sequence.length <= 2 * shared_length(it.tokens, tokens)
            return it.used < since and not is_origin and (it.is_ahead or self._is_outdated(it))

        if fits(self._decoder.pages_in_use, self.bytes_held):
            return True
        spare = sorted(filter(is_spare, self._snapshots), key=lambda it: (it.is_ahead, it.used))
        kept = [it.sequence for it in self._snapshots if it not in spare]
        kept_bytes = _native.bytes_held([sequence, *kept])
        if not fits((kept_bytes - state * len(kept)) // page, kept_bytes):
            return False
        while spare and not fits(self._decoder.pages_in_use, self.bytes_held):
            self._drop(spare.pop(0))
        return fits(self._decoder.pages_in_use, self.bytes_held)

    def drop_branch(self, branch: Tokens, trunk: Tokens) -> None:
        """Drops the snapshots along `branch` and beyond its end, from where it parts from `trunk`."""
        fork = shared_length(branch, trunk)
        self._snapshots = [
            it
            for it in self._snapshots
            if not fork < shared_length(it.tokens, branch) == min(len(it.tokens), len(branch))
        ]

    @contextmanager
    def expecting(self, job: Job, count: int, tokens: int) -> Iterator[None]:
        """For adding that many snapshots of about so many tokens. If they are worth a move, the device has room for
        their states, since `use` cannot pause."""
        count *= tokens >= self._least_spilled_tokens
        self._expected.append(count)
        try:
            if count:
                self.spill_states(job)
            yield
        finally:
            self._expected.remove(count)

    def lacks_room(self, spare: int = 0) -> bool:
        """On the device, for the states that are expected and that many more."""
        holds_all = self._device_states >= most_snapshots(self._slots)
        return not holds_all and len(self._on_device()) > max(0, self._device_states - sum(self._expected) - spare)

    def spill_states(self, job: Job, spare: int = 0) -> None:
        """Until it no longer lacks room. Any other job may carry the work on while this one pauses."""
        while self.lacks_room(spare):
            self._spill_slice(self._on_device()[0])
            job.pause()

    def clear(self) -> None:
        self._snapshots = []

    def _drop(self, snapshot: Snapshot) -> None:
        self._snapshots = [other for other in self._snapshots if other is not snapshot]

    def _on_device(self) -> list[Snapshot]:
        return [it for it in self._snapshots if it.sequence.has_state_on_device]

    def _spill_slice(self, snapshot: Snapshot) -> None:
        """One that is quicker to make again is dropped instead, and so are the oldest that the host has no room for."""
        if self._is_quick_to_make(snapshot) or not self._host_states:
            return self._drop(snapshot)
        on_host = [it for it in self._snapshots if not it.sequence.has_state_on_device]
        if len(on_host) >= self._host_states:
            self._drop(on_host[0])
        snapshot.sequence.spill(most_bytes=SLICE_BYTES)

    def _fit_states(self) -> None:
        """Without a pause. So on a GPU a state moves only as a last resort, when many long prompts end in one step."""
        while len(states := self._on_device()) > self._device_states:
            cheap = (it for it in states if self._is_quick_to_make(it) or (self._is_on_gpu and it.logits is not None))
            if snapshot := next(cheap, None):
                self._drop(snapshot)
            else:
                self._spill_slice(states[0])

    def _is_quick_to_make(self, it: Snapshot) -> bool:
        """Quicker than to move: from nothing, or if its state is large, from another snapshot."""
        near = (
            other for other in self._snapshots if 0 <= len(it.tokens) - len(other.tokens) < self._least_spilled_tokens
        )
        return len(it.tokens) < self._least_spilled_tokens or (
            self._decoder.recurrent_bytes > _SLOW_TO_SPILL
            and any(other is not it and other.logits is None and _begins(it.tokens, other.tokens) for other in near)
        )

    def _ahead(self) -> list[Snapshot]:
        return sorted((it for it in self._snapshots if it.is_ahead), key=lambda it: it.used)

    def _least_needed(self) -> Snapshot:
        """What was read ahead outlasts what is outdated, and nothing else."""
        ahead = self._ahead()
        return next(filter(self._is_outdated, self._snapshots), ahead[0]) if ahead else self._snapshots[0]

    def _is_outdated(self, it: Snapshot) -> bool:
        """Its conversation is no longer live, or has gone past it."""
        later = (other for other in self._snapshots if other.used > it.used and not other.is_ahead)
        return it.used < time.monotonic() - LIVE_SECONDS or any(
            it.logits is None and other.logits is None and _begins(other.tokens, it.tokens) for other in later
        )


def _begins(tokens: Tokens, prefix: Tokens) -> bool:
    return len(prefix) <= len(tokens) and shared_length(tokens, prefix) == len(prefix)
