"""Cuts material into the sentence-sized pieces that the encoder reads, and a question into its parts. In bytes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.assets.asset_file import Floats
from pflash.prompt.prompt import Span

Spans = NDArray[np.int64]  # [count, 2]

_SHORTEST, _LONGEST = 24, 320
_CLAUSE_END = re.compile(r"[,;] |，|；|、|以及| (?:and|und|et|y|e|en|i|и|och|oraz|ve) ".encode())
_SHORTEST_SENTENCE, _SHORTEST_CLAUSE, _MOST_PARTS = 8, 14, 12


class Pieces(NamedTuple):
    spans: Spans  # in order
    vectors: Floats


class CutBack:
    """Pieces that reach out of some runs are cut back and read again, or a question would match itself."""

    def __init__(self, text: bytes, pieces: Spans, runs: Sequence[Span]) -> None:
        begins, ends = np.array(runs).T
        firsts, stops = np.searchsorted(ends, pieces[:, 0], "right"), np.searchsorted(begins, pieces[:, 1])
        own = np.minimum(firsts, len(runs) - 1)
        is_inside = (begins[own] <= pieces[:, 0]) & (pieces[:, 1] <= ends[own])
        rests = [
            Span(max(run.begin, int(pieces[at, 0])), min(run.end, int(pieces[at, 1])))
            for at in np.flatnonzero(~is_inside).tolist()
            for run in runs[firsts[at] : stops[at]]
        ]
        new = pieces_of(text, rests)
        spans = np.concatenate([pieces[is_inside], new])
        order = np.argsort(spans[:, 0], kind="stable")
        self.new_texts, self._spans = as_read(text, new), spans[order]
        self._sources = np.append(np.flatnonzero(is_inside), len(pieces) + np.arange(len(new)))[order]

    def pieces(self, vectors: Floats, new_vectors: Floats) -> Pieces:
        """Given those of the earlier pieces, and of `new_texts`."""
        joined = vectors.take(self._sources, 0, mode="clip")  # they are megabytes, so they are copied only once
        joined[self._sources >= len(vectors)] = new_vectors
        return Pieces(self._spans, joined)


def pieces_of(text: bytes, runs: Iterable[Span]) -> Spans:
    """They cover the runs. Where they end depends on the text alone, so most are the same after an edit."""
    pieces: list[tuple[int, int]] = []
    for begin, last in runs:
        for end in (*_sentence_ends(text, Span(begin, last), at_any_line=False), last):
            if begin + _SHORTEST <= end <= last - _SHORTEST or end == last > begin:
                pieces += _short_enough(text, begin, end) if end - begin > _LONGEST else [(begin, end)]
                begin = end
    return np.array(pieces, np.int64).reshape(-1, 2)


def _sentence_ends(text: bytes, span: Span, at_any_line: bool) -> list[int]:
    return [span.begin + end for end in _native.sentence_ends(text[span.begin : span.end], at_any_line).tolist()]


def _short_enough(text: bytes, begin: int, end: int) -> Iterator[Span]:
    while end - begin > _LONGEST:
        limit = min(begin + _LONGEST, end - _SHORTEST)
        found = (text.rfind(gap, begin + _LONGEST // 3, limit) + 1 for gap in (b"\n", b" "))
        cut = next(filter(None, found), limit)
        yield Span(begin, cut)
        begin = cut
    yield Span(begin, end)


def sentences_of(text: bytes, question: Span) -> list[Span]:
    return _split(_sentence_ends(text, question, at_any_line=True), question, _SHORTEST_SENTENCE)


def clauses_of(text: bytes, sentence: Span) -> list[Span]:
    return _split([match.end() for match in _CLAUSE_END.finditer(text, *sentence)], sentence, _SHORTEST_CLAUSE)


def _split(ends: list[int], whole: Span, shortest: int) -> list[Span]:
    parts, begin = list[Span](), whole.begin
    for end in ends:
        if min(end - begin, whole.end - end) >= shortest and len(parts) + 1 < _MOST_PARTS:
            parts.append(Span(begin, end))
            begin = end
    return [*parts, Span(begin, whole.end)]


def as_read(text: bytes, pieces: Spans) -> list[str]:
    return [text[begin:end].decode(errors="ignore").strip() for begin, end in pieces.tolist()]
