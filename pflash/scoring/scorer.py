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
from pflash.scoring.lexical import Lexicon
from pflash.scoring.query import Query

Scores = NDArray[np.float64]  # per drafter token; sums to 1
_Slots = NDArray[np.int32]  # per row: where its key or query is kept, or -1

_OVERLAP = 16  # a window's first few tokens attract attention for being first, so they are read but not scored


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
        self.spec = spec or choose_head(drafter)
        self._lexicon = Lexicon(drafter.tokenizer)
        self._context = drafter.shape.context
        self._batch_tokens = device.chunk_tokens
        self._decoder, self._head = load_head(drafter, self.spec, device.backend)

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
        in_windows = self.spec.in_windows or len(prompt) > self._context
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
        scores **= self.spec.sharpness
        scores /= scores.sum()
        for begin, end in query.wording:
            keys[begin:end] = False
        if query.wording:
            scores += self.spec.lexical_weight * (self._lexicon.mass(prompt.tokens, query.wording, keys) - scores)
        return scores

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
        size = max(1, min(WINDOW_TOKENS, self._context - 1 - _OVERLAP))

        def pieces() -> Iterator[_Piece]:
            for start in range(0, len(prompt), size):
                rows = Span(start, min(start + size, len(prompt)))
                yield self._read_apart(prompt, rows, _OVERLAP, first_key=start)
            for window, span in zip(query.windows, slots, strict=True):
                yield self._read_apart(prompt, window.rows, min(window.lead_in, size), first_query=span.begin)

        return slots, _in_batches(pieces(), self._batch_tokens)

    def _read_apart(
        self, prompt: Prompt, rows: Span, lead_in: int, first_key: int | None = None, first_query: int | None = None
    ) -> _Piece:
        """A sequence's first token soaks up attention, whatever it is, so the prompt's own first token leads."""
        start = max(0, rows.begin - lead_in)
        tokens = np.concatenate([prompt.tokens[: min(start, 1)], prompt.tokens[start : rows.end]])

        def slots(first: int | None) -> _Slots:
            numbers = np.full(len(tokens), -1, np.int32)
            if first is not None:
                numbers[-rows.size :] = np.arange(first, first + rows.size)
            return numbers

        return _Piece(self._decoder.new_sequence(), tokens, slots(first_key), slots(first_query))


def _in_batches(pieces: Iterator[_Piece], batch_tokens: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        if batch and sum(len(member.tokens) for member in (*batch, piece)) > batch_tokens:
            yield batch
            batch = []
        batch.append(piece)
    yield batch
