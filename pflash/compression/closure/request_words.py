"""The sentences that have a rare word of the request. A second answer, or the truth behind a false premise, is likelier
there than anywhere else."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from pflash.compression.closure import cues
from pflash.compression.closure.concordance import Concordance
from pflash.compression.closure.links import Link, Purse, Rank
from pflash.compression.closure.sentences import Sentences

HAS_WORDS = "has words of the request"

_WORD = re.compile(r"[^\W\d_]{3,30}")
_ROW = re.compile(r"\s*\|.*\||\s*\S.*?(?:\t| {3}) *\S")
_ENGLISH_ENDING = re.compile(r"(?<=\w{3})(?:e?[ds]|ing)$")
_COMMON = frozenset(cues.COMMON.split())
_MOST_WORDS, _MOST_SENTENCES = 32, 10


class RequestWords:
    def __init__(self, sentences: Sentences, concordance: Concordance, request: str) -> None:
        self._sentences, self._weights = sentences, defaultdict[int, float](float)
        words = [word for word in dict.fromkeys(_WORD.findall(request.lower())) if word not in _COMMON]
        for word in words[:_MOST_WORDS]:
            stem = _ENGLISH_ENDING.sub("", word)
            forms = concordance.terms_of(f"{word} {stem} {stem}s {stem}d {stem}ed {stem}ing")
            places = [
                concordance.postings.places(term)[: 8 * _MOST_SENTENCES] for term in set(forms[forms >= 0].tolist())
            ]
            having = {sentence for each in places for sentence in concordance.sentence_of[each].tolist()}
            if len(having) <= _MOST_SENTENCES + 1:  # the request may be one
                for sentence in (others := [it for it in having if not sentences.is_of(it, request)]):
                    self._weights[sentence] += math.log2(2 * _MOST_SENTENCES / len(others))

    def __contains__(self, sentence: int) -> bool:
        return sentence in self._weights

    def links(self) -> Iterator[Link]:
        """Their strengths are near 0, so they set the order and not the price. A table is never scored, so its rows
        cannot be evidence, and yet they need their footnotes and terms."""
        for sentence, weight in sorted(self._weights.items()):
            span = self._sentences.span(sentence)
            if _ROW.match(self._sentences.text(sentence)):
                yield Link(span, HAS_WORDS)
            else:
                yield Link(span, HAS_WORDS, weight / 100, Rank.SHOWN, Purse.WORDS)
