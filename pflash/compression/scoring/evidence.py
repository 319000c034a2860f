"""What a head's ranker knows of each segment: the question's attention and words, then ties to the best segments.

Columns are shares, or are relative to the prompt's own median or best, so they mean the same at any length.
Trained heads depend on their order: a change needs a new `RANKER_FEATURES`.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pflash.compression.assets.ranker import Ranker
from pflash.compression.scoring.words import WordIndex, words_of
from pflash.compression.selection.scores import Mass
from pflash.compression.selection.segments import Cuts
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt, Span

Columns = NDArray[np.float32]  # [segments, features], a column in one piece

LOG_ATTENTION, BEST_ATTENTION, MATCHED_STEMS = 1, 2, 10  # columns of `direct`
_NAME, _RARE = re.compile(rb"(?<=[^.!?\n] )[A-Z]\w{2,}"), 0.4  # a capital amid a sentence; a term's weight
_LATIN_WORD = re.compile(rb"[A-Za-z]\w{2,}")
_CODE_MARKS, _CODE_SHARE, _SAMPLE_STEP = b"=_(){}", 0.04, 7  # bytes
_SOURCES = 3  # the best segments, from which a second hop is followed
_REACHES = (64, 256, 1024)  # tokens
_AS_FULLY, _LEAST_WORDS = 0.7, 0.25  # shares of a question's words: of the best segment's, and of all
_MOST_MENTIONS, _BEST_MENTIONS = 24, 2  # segments; with more, the words are the text's topic, and only the best count
_FEW_TOKENS = 128  # of mentions, which any text can afford
_DOUBT = 0.25  # the relevance that is spread evenly, so that a question which matches nothing scores all alike
_LENGTH_POWER = 0.6  # of two equally likely segments the shorter is the better buy


class Evidence:
    def __init__(
        self, prompt: Prompt, cuts: Cuts, material: Mask, questions: Sequence[bytes], rarity: Callable[[str], float]
    ) -> None:
        """Only segments that are all `material` are ranked; there must be one."""
        self._cuts, self._ranked = cuts, np.logical_and.reduceat(material, cuts[:-1])
        self.begins, self.ends = cuts[:-1][self._ranked], cuts[1:][self._ranked]
        self.lengths = self.ends - self.begins
        self.edges = prompt.offsets[[self.begins, self.ends]].T.astype(np.int64)  # in bytes
        text, edges = prompt.rendering.text, self.edges.tolist()
        self._words = WordIndex([text[begin:end] for begin, end in edges], questions, rarity)
        sample = text[edges[0][0] : edges[-1][1] : _SAMPLE_STEP]
        self.is_code = sum(map(sample.count, _CODE_MARKS)) >= _CODE_SHARE * len(sample)
        # Whether each segment goes on from the one before: in the same paragraph, and in the same line.
        around = np.frombuffer(text, np.uint8).take(self.edges[1:, :1] + np.arange(-2, 2), mode="clip")
        breaks = (around == ord("\n")).sum(axis=1)
        self._joins = np.append(0, (self.begins[1:] == self.ends[:-1]) * (2 - np.minimum(breaks, 2)) / 2)
        self._ties: dict[tuple[int, int], Mass] = {}  # both networks mostly follow the same sources

    def relevance(self, ranker: Ranker, question: int, direct: Columns) -> Mass:
        """Per segment, the probability that the question needs it."""
        logits = ranker.second(self.with_ties(question, direct, ranker.first(direct)))
        return np.asarray(0.5 + 0.5 * np.tanh(logits / 2), np.float64)

    def has_rare_name(self, question: int, text: bytes) -> bool:
        """Whether a few segments have a name from the question, which may have nothing else in their language."""
        is_in_another_script = 2 * sum(byte >= 0x80 for byte in text) > len(text)
        if not (found := (_LATIN_WORD if is_in_another_script else _NAME).findall(text)):
            return False
        whole, names = self._words.whole, set(words_of(b" ".join(found)))
        asked = whole.of_word[self._words.question(question)].tolist()
        return any(
            word in names and whole.starts[term] < whole.starts[term + 1] and whole.weights[term] >= _RARE
            for word, term in zip(words_of(text), asked, strict=True)
        )

    def mentions(self, direct: Columns, most_share: float) -> list[Span]:
        """All that is said of X may answer "What is X?", however little of it looks like an answer."""
        shares = direct[:, MATCHED_STEMS] / 3
        found = np.flatnonzero(shares >= max(_AS_FULLY * shares.max(), _LEAST_WORDS))
        most_tokens = max(most_share * self.lengths.sum(), _FEW_TOKENS)
        if len(found) > _MOST_MENTIONS or self.lengths[found].sum() > most_tokens:
            found = found[np.argsort(-shares[found], kind="stable")[:_BEST_MENTIONS]]
        return list(map(Span, self.begins[found].tolist(), self.ends[found].tolist()))

    def likeliest(self, relevance: Mass, count: int) -> list[tuple[Span, float]]:
        """A blank line can draw much attention, and answers nothing."""
        order = np.argsort(np.where(self._words.lengths > 0, -relevance, 1), kind="stable")[:count].tolist()
        return [(Span(int(self.begins[at]), int(self.ends[at])), float(relevance[at])) for at in order]

    def densities(self, relevance: Mass) -> Mass:
        worth = relevance * (self.lengths / self.lengths.mean()) ** _LENGTH_POWER
        return np.asarray(worth / self.lengths + _DOUBT / self.lengths.sum(), np.float64)

    def per_token(self, values: Mass) -> Mass:
        """0 outside the ranked segments."""
        by_segment = np.zeros(len(self._ranked))
        by_segment[self._ranked] = values
        return np.repeat(by_segment, np.diff(self._cuts))

    def direct(self, question: int, mass: Mass) -> Columns:
        """`mass` is the question's attention."""
        sums, peaks = (
            np.log(how.reduceat(mass, self._cuts[:-1])[self._ranked] + 1e-12) for how in (np.add, np.maximum)
        )
        density = sums - np.log(self.lengths)
        columns = [np.log(self.lengths / 100), np.maximum(sums, -16) / 4 + 1.5]
        for values in (density, sums, peaks):
            columns += [np.clip(values - np.median(values), -4, 8) / 3, np.maximum(values - values.max(), -10) / 3 + 1]

        words, asked = self._words, self._words.question(question)
        damping = 1.2 * (0.25 + 0.75 * words.lengths / max(1, words.lengths.mean()))  # as in BM25
        for terms in (words.whole, words.stems, words.short, words.pairs):
            flags = terms.flags(asked)
            total = terms.weights[flags].sum() + 0.2
            saturated = terms.matched(flags, damping)
            columns += [3 * terms.matched(flags) / total, 2 * saturated / (saturated.max() + 0.1)]
        for terms in (words.stems, words.short):
            columns.append(3 * terms.opening_share(terms.flags(asked)))
        return np.array(columns, np.float32).T

    def with_ties(self, question: int, direct: Columns, logits: Mass) -> Columns:
        """`logits` are the first network's."""
        order = np.argsort(-logits, kind="stable")
        shares = np.exp(logits - logits.max())
        ranks = np.argsort(order)
        columns = [np.maximum(logits, -10) / 4 + 1, np.maximum(logits - logits.max(), -10) / 4 + 1]
        columns += [np.log1p(np.minimum(ranks, 50)) - 2, np.full(len(logits), logits.max() / 4)]
        columns += self._neighbours(shares) + self._hops(question, order[:_SOURCES], shares)
        return np.concatenate([direct.T, np.array(columns, np.float32)]).T

    def _neighbours(self, shares: Mass) -> list[Mass]:
        before, after = np.sqrt(np.append(0, shares[:-1])), np.sqrt(np.append(shares[1:], 0))
        columns = [2 * before, 2 * after, 2 * before * self._joins, 2 * after * np.append(self._joins[1:], 0)]
        totals, middles = np.append(0, np.cumsum(shares)), (self.begins + self.ends) / 2
        for reach in _REACHES:
            first, last = np.searchsorted(middles, [self.begins - reach, self.ends + reach])
            columns += [
                np.sqrt(np.maximum(0, part)) for part in (totals[:-1] - totals[first], totals[last] - totals[1:])
            ]
        return [*columns, np.full(len(shares), np.log(np.median(self.lengths) / 100))]

    def _hops(self, question: int, sources: NDArray[np.int64], shares: Mass) -> list[Mass]:
        for source in sources.tolist():
            if (question, source) not in self._ties:
                self._ties[question, source] = self._ties_to(question, source)
        ties = [self._ties[question, source] * np.sqrt(shares[source]) for source in sources.tolist()]
        return [*ties[0], *reduce(np.maximum, ties)]

    def _ties_to(self, question: int, source: int) -> Mass:
        """What a source names, what names it, what shares its rare words, and what has the question's other words."""
        words, stems, pairs = self._words, self._words.stems, self._words.pairs
        asked, asked_pairs = (terms.flags(words.question(question)) for terms in (stems, pairs))
        own, own_pairs = (terms.flags(words.segment(source)) for terms in (stems, pairs))
        name = stems.flags(words.opening(source))
        tie = np.stack(
            [
                3 * stems.opening_share(own),
                3 * stems.opening_share(own & ~asked),
                4 * pairs.opening_share(own_pairs & ~asked_pairs),
                2 * stems.matched(name) / (stems.weights[name].sum() + 0.2),
                np.log1p(stems.matched(own & ~asked)),
                np.log1p(pairs.matched(own_pairs & ~asked_pairs)),
                5 * stems.matched(asked & ~own) / (stems.weights[asked].sum() + 0.2),
            ]
        )
        tie[:, source] = 0
        return tie
