"""Runs the drafter over a prompt and returns each token's share of the query's attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.cancellation import Cancellation
from pflash.errors import CompressionError
from pflash.models.devices import Device
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens
from pflash.prompt.prompt import Prompt, Span
from pflash.scoring.heads import WINDOW_TOKENS, HeadSpec, choose_head, load_head
from pflash.scoring.query import Query

Scores = NDArray[np.float64]  # per drafter token; sums to 1
_Slots = NDArray[np.int32]  # per row: where its key or query is kept, or -1


@dataclass(frozen=True)
class _Piece:
    """Tokens that extend one sequence."""

    sequence: _native.Sequence
    tokens: Tokens
    key_slots: _Slots
    query_slots: _Slots


class Scorer:
    def __init__(self, drafter: ModelFile, device: Device, spec: HeadSpec | None = None) -> None:
        self.tokenizer = drafter.tokenizer
        self._spec = spec or choose_head(drafter)
        self._context = drafter.shape.context
        self._batch_tokens = device.chunk_tokens
        self._decoder, self._head = load_head(drafter, self._spec, device.backend)

    def score(self, prompt: Prompt, query: Query, cancellation: Cancellation) -> Scores:
        try:
            for _attempt in range(2):
                scores = self._mixed_mass(prompt, query, cancellation)
                if np.isfinite(scores).all():
                    return scores
        except _native.NativeError as error:
            raise CompressionError("compress_failed", str(error)) from None
        raise CompressionError("nonfinite_scores", "the drafter's attention is not finite")

    def _mixed_mass(self, prompt: Prompt, query: Query, cancellation: Cancellation) -> Scores:
        in_windows = self._spec.in_windows or len(prompt) > self._context
        slots, batches = (self._windows if in_windows else self._whole_prompt)(prompt, query)
        reading = _native.Reading(self._head, len(prompt), max(span.end for span in slots))
        for batch in batches:
            cancellation.check()
            reading.read(
                [_native.Feed(piece.sequence, piece.tokens) for piece in batch],
                np.concatenate([piece.key_slots for piece in batch]),
                np.concatenate([piece.query_slots for piece in batch]),
            )
            batch.clear()  # frees the windows' pages before the next batch takes its own

        main = query.windows[0].rows
        keys = np.ones(len(prompt), np.bool_)
        keys[main.begin : main.end if query.open_suffix else None] = False
        scores = np.zeros(len(prompt))
        for window, span in zip(query.windows, slots, strict=True):
            visible = keys.copy()
            visible[window.rows.begin : window.rows.end] = False
            scores += window.weight * reading.mass(*span, visible)
        return scores / sum(window.weight for window in query.windows)

    def _whole_prompt(self, prompt: Prompt, query: Query) -> tuple[list[Span], Iterator[list[_Piece]]]:
        is_query = np.zeros(len(prompt), np.bool_)
        for window in query.windows:
            is_query[window.rows.begin : window.rows.end] = True
        query_slots = np.where(is_query, np.cumsum(is_query) - 1, -1).astype(np.int32)
        key_slots = np.arange(len(prompt), dtype=np.int32)
        sequence = self._decoder.new_sequence()
        chunks = (slice(start, start + self._batch_tokens) for start in range(0, len(prompt), self._batch_tokens))
        slots = [Span(int(query_slots[w.rows.begin]), int(query_slots[w.rows.end - 1]) + 1) for w in query.windows]
        return slots, ([_Piece(sequence, prompt.tokens[rows], key_slots[rows], query_slots[rows])] for rows in chunks)

    def _windows(self, prompt: Prompt, query: Query) -> tuple[list[Span], Iterator[list[_Piece]]]:
        slots = [
            Span(*ends) for ends in pairwise(accumulate((window.rows.size for window in query.windows), initial=0))
        ]
        size = min(WINDOW_TOKENS, self._context - 1)

        def pieces() -> Iterator[_Piece]:
            for start in range(0, len(prompt), size):
                positions = np.arange(start, min(start + size, len(prompt)), dtype=np.int32)
                yield self._read_apart(prompt, start, positions, np.full_like(positions, -1))
            for window, span in zip(query.windows, slots, strict=True):
                lead_in = min(window.lead_in, size - 1)
                query_slots = np.concatenate([np.full(lead_in, -1), np.arange(*span)]).astype(np.int32)
                yield self._read_apart(prompt, window.rows.begin - lead_in, np.full_like(query_slots, -1), query_slots)

        return slots, _in_batches(pieces(), self._batch_tokens)

    def _read_apart(self, prompt: Prompt, start: int, key_slots: _Slots, query_slots: _Slots) -> _Piece:
        """A sequence's first token soaks up attention whatever it is, so the prompt's own goes first and is not kept."""
        tokens = prompt.tokens[start : start + len(key_slots)]
        if start > 0:
            tokens, key_slots, query_slots = (
                np.insert(tokens, 0, prompt.tokens[0]),
                np.insert(key_slots, 0, -1),
                np.insert(query_slots, 0, -1),
            )
        return _Piece(self._decoder.new_sequence(), tokens, key_slots, query_slots)


def _in_batches(pieces: Iterator[_Piece], batch_tokens: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        if batch and sum(len(member.tokens) for member in (*batch, piece)) > batch_tokens:
            yield batch
            batch = []
        batch.append(piece)
    yield batch
