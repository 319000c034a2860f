"""Simpler ways to shorten a prompt. They are told where the question and the passages are, which pflash is not."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pflash.models.tokenizer import Offsets
from pflash.prompt.pins import Mask
from pflash_tools.evaluation.cases import Case

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # k1 and b
_WORD = re.compile(r"[^\W_]+")


def bm25_scores(question: str, passages: Sequence[str]) -> list[float]:
    """Okapi BM25 (Robertson and Zaragoza 2009) over lower-case words, with Lucene's inverse document frequency."""
    counts = [Counter(_WORD.findall(passage.lower())) for passage in passages]
    mean_length = max(1, sum(words.total() for words in counts)) / len(counts)
    scores = [0.0] * len(counts)
    for word in sorted(set(_WORD.findall(question.lower()))):
        having = [index for index, words in enumerate(counts) if word in words]
        rarity = math.log(1 + (len(counts) - len(having) + 0.5) / (len(having) + 0.5))
        for index in having:
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * counts[index].total() / mean_length)
            scores[index] += rarity * counts[index][word] * (_SATURATION + 1) / (counts[index][word] + damping)
    return scores


def _by_bm25(case: Case, offsets: Offsets, tokens: int) -> Mask:
    question, *passages = (case.text[begin:end].decode() for begin, end in (case.request, *case.passages))
    return _take(case, offsets, tokens, np.argsort(-np.array(bm25_scores(question, passages)), kind="stable"))


def _at_random(case: Case, offsets: Offsets, tokens: int) -> Mask:
    return _take(case, offsets, tokens, random.Random(case.text).sample(range(len(case.passages)), len(case.passages)))


def _head_and_tail(case: Case, offsets: Offsets, tokens: int) -> Mask:
    kept, left = _request_only(case, offsets, tokens)
    others = np.flatnonzero(~kept[offsets[:-1]])
    if left >= len(others):
        return np.ones_like(kept)
    kept[: offsets[others[left // 2]]] = kept[offsets[others[-(left - left // 2)]] if left else len(kept) :] = True
    return kept


def _take(case: Case, offsets: Offsets, tokens: int, order: Iterable[int]) -> Mask:
    """Whole passages, skipping those that do not fit."""
    kept, left = _request_only(case, offsets, tokens)
    sizes = np.diff(np.searchsorted(offsets, case.passages)).ravel()
    for index in order:
        if sizes[index] <= left:
            kept[slice(*case.passages[index])], left = True, left - sizes[index]
    return kept


def _request_only(case: Case, offsets: Offsets, tokens: int) -> tuple[Mask, int]:
    kept = np.zeros(len(case.text), np.bool_)
    kept[slice(*case.request)] = True
    return kept, max(0, tokens - int(kept[offsets[:-1]].sum()))


# From a case, the offsets of its tokens and how many may stay, to the bytes that are kept.
BASELINES: dict[str, Callable[[Case, Offsets, int], Mask]] = {
    "bm25": _by_bm25,
    "truncation": _head_and_tail,
    "random": _at_random,
}
