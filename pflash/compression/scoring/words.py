"""The words of a prompt's segments, indexed for matching. They come from the text, so no tokenizer hides a match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.scoring.spelling import UNSPACED as UNSPACED
from pflash.compression.scoring.spelling import Numbers, Spelling

Weights = NDArray[np.float64]

_PREFIXES = (5, 3)  # letters: these match inflections, and the short forms that code is fond of
_OPENING_WORDS, _OPENING_DECAY = 10, 0.8


def words_of(text: bytes) -> list[str]:
    return Spelling([text]).words()


@dataclass(frozen=True)
class Terms:
    """One way of reading the words: whole, by a prefix, or in pairs. A posting is one term in one segment."""

    of_word: Numbers  # per word of the text, then of the questions
    starts: Numbers  # of each term's postings, then their count
    segments: Numbers  # per posting
    counts: Numbers
    weights: Weights  # per term: how much a match proves
    segment_count: int
    openings: Numbers  # [segments, words]: the first words of each, then -1

    @classmethod
    def of(cls, of_word: Numbers, segment_starts: Numbers, rarities: Weights, openings: Numbers) -> "Terms":
        """`rarities` are per term. Words past the last segment are the questions', and have no postings."""
        count = len(openings)
        starts, segments, counts = _native.count_postings(of_word, segment_starts, len(rarities))
        in_prompt = np.log((count + 1) / (np.maximum(np.diff(starts), 1) + 0.5)) / np.log((count + 1) / 1.5)
        return cls(of_word, starts, segments, counts, np.maximum(in_prompt, 0) * rarities, count, openings)

    def flags(self, words: slice) -> NDArray[np.bool_]:
        """Per term, whether those words have it."""
        flags = np.zeros(len(self.weights), np.bool_)
        flags[self.of_word[words]] = True
        return flags

    def matched(self, flags: NDArray[np.bool_], damping: Weights | None = None) -> Weights:
        """Per segment, the weight of the flagged terms in it. With a segment's `damping`, repeats count as in BM25."""
        terms = np.flatnonzero(flags)
        having = self.starts[terms + 1] - self.starts[terms]
        found = np.repeat(self.starts[terms + 1] - np.cumsum(having), having) + np.arange(having.sum())
        segments, weights = self.segments[found], np.repeat(self.weights[terms], having)
        if damping is not None:
            weights *= self.counts[found] / (self.counts[found] + damping[segments])
        return np.bincount(segments, weights, self.segment_count).astype(np.float64)

    def opening_share(self, flags: NDArray[np.bool_]) -> Weights:
        """Per segment, how much of its first words is flagged. A title or a function's name stands there."""
        terms, segments, shares = self._opening_words
        found = np.flatnonzero(flags.take(terms))
        return np.bincount(segments[found], shares[found], self.segment_count).astype(np.float64)

    @cached_property
    def _opening_words(self) -> tuple[Numbers, Numbers, Weights]:
        segments, places = np.nonzero(self.openings >= 0)
        terms = self.of_word[self.openings[segments, places]]
        weights = self.weights[terms] * (_OPENING_DECAY ** np.arange(_OPENING_WORDS))[places]
        return terms, segments, weights / (np.bincount(segments, weights, self.segment_count) + 0.1)[segments]


class WordIndex:
    def __init__(self, segments: Sequence[bytes], questions: Sequence[bytes], rarity: Callable[[str], float]) -> None:
        spelling = Spelling([*segments, *questions])
        (words, samples), self._starts = spelling.numbered(), spelling.starts
        self.segment_count = count = len(segments)
        self.lengths, places = np.diff(self._starts[: count + 1]), np.arange(_OPENING_WORDS)
        openings = np.where(places < self.lengths[:, None], self._starts[:count, None] + places, -1)
        rarities, uses = np.array(list(map(rarity, spelling.words(samples))), np.float64), np.bincount(words)

        def terms(of_word: Numbers, by_term: Weights) -> Terms:
            return Terms.of(of_word, self._starts[: count + 1], by_term, openings)

        def by_prefix(letters: int) -> Terms:
            prefixes = spelling.numbered(samples, letters)[0]
            return terms(prefixes[words], np.bincount(prefixes, rarities * uses) / np.bincount(prefixes, uses))

        self.whole = terms(words, rarities)
        self.stems, self.short = map(by_prefix, _PREFIXES)
        following, by_word = np.roll(self.stems.of_word, -1), rarities[words]
        pair_rarities = (by_word + np.roll(by_word, -1)) / 2
        ends = self._starts[1:][np.diff(self._starts) > 0] - 1
        following[ends], pair_rarities[ends] = len(samples), 0  # a text's last word starts no pair
        places = np.arange(len(words))
        pairs = _native.number_ranges(self.stems.of_word * (len(samples) + 1) + following, places, places + 1)[0]
        self.pairs = terms(pairs, np.bincount(pairs, pair_rarities) / np.bincount(pairs))

    def segment(self, index: int) -> slice:
        return slice(self._starts[index], self._starts[index + 1])

    def opening(self, index: int) -> slice:
        return slice(self._starts[index], min(self._starts[index] + _OPENING_WORDS // 2, self._starts[index + 1]))

    def question(self, index: int) -> slice:
        return self.segment(self.segment_count + index)
