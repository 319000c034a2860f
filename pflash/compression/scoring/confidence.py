"""Whether the evidence was found, and how much to keep in case it was not."""

from collections.abc import Sequence
from operator import lt
from typing import NamedTuple

import numpy as np

# A finding's strength puts its signs on one scale. Here is where nearness lies on it.
_BY_CHANCE, _OF_AN_ANSWER = 0.28, 0.56
_PROBABILITY_SCALE, _WORDS_SCALE = 0.7, 0.9
_LEAST_STRENGTH, _NAME_STRENGTH = 0.35, 0.45
_STRENGTHS = (_LEAST_STRENGTH, 0.37, 0.43, 0.5)
_WIDEST, _WIDER, _WIDE = 0.75, 0.6, 0.35  # the shares at the first three; the last adds nothing to the keep ratio
_VAGUE_SIGNS = (0.25, 0.25, 1.0), (1.0, 0.25, 0.6)  # below either's probability, words and nearness
_IF_VAGUE = 0.52
# The spread counts every sentence with a marker of its own, though many are neighbours. It is too hopeful where few of
# the question's words are found.
_OF_THE_SPREAD = (0.3, 0.4), (1.0, 0.8)  # by the share of those words
_USUAL_TOKENS, _LENGTH_POWER = 8000, 0.2  # a smaller share of a longer text holds as many guesses
# Between each of these pairs, a finding turns from doubtful to clear.
_CLEAR_STRENGTHS, _CLEAR_PROBABILITIES, _CLEAR_SPREADS = (0.5, 0.62), (0.3, 0.6), (0.25, 0.08)
_CLEAR_PART = 0.65  # of the keep ratio


class Finding(NamedTuple):
    """The best that the material offers one question, or one part of a question."""

    probability: float  # of a segment, by either network
    words: float  # the share of the question's words that one segment has, rare ones counting more
    nearness: float  # in meaning, of a sentence
    spread: float  # the share of the tokens in the sentences that probably hold the answer
    has_name: bool  # a rare name of the question is in the material
    is_question: bool  # and not, say, "Answer briefly."

    @property
    def strength(self) -> float:
        by_meaning = _BY_CHANCE + self.nearness * (_OF_AN_ANSWER - _BY_CHANCE)
        by_words = max(_WORDS_SCALE * self.words, _NAME_STRENGTH * self.has_name)
        return max(_PROBABILITY_SCALE * self.probability, by_words, by_meaning)

    @property
    def is_vague(self) -> bool:
        """Only meaning speaks for it, and not loudly, as when the question is in another language than the text."""
        signs = (self.probability, self.words, self.nearness)
        return not self.has_name and any(all(map(lt, signs, limits)) for limits in _VAGUE_SIGNS)

    @property
    def clarity(self) -> float:
        """From 0 to 1. One sign makes a finding strong, but it takes all to make it clear."""
        signs = (
            (self.strength, _CLEAR_STRENGTHS),
            (self.probability, _CLEAR_PROBABILITIES),
            (self.spread, _CLEAR_SPREADS),
        )
        return max(0, min(1, *((value - doubtful) / (clear - doubtful) for value, (doubtful, clear) in signs)))


def is_confident(findings: Sequence[Finding]) -> bool:
    return max(it.strength for it in _deciding(findings)) >= _LEAST_STRENGTH


def wanted_share(findings: Sequence[Finding], tokens: int) -> float:
    """The weakest decides. It may be a courtesy such as "Can you help?", so alone it never makes the prompt whole."""
    wide = _WIDE * _shrinking(tokens)
    return max(
        max(
            float(np.interp(it.strength, _STRENGTHS, (_WIDEST, _WIDER, wide, 0))),
            min(float(np.interp(it.words, *_OF_THE_SPREAD)) * it.spread, wide),
            _IF_VAGUE * _shrinking(tokens) * it.is_vague,
        )
        for it in _deciding(findings)
    )


def needed_part(findings: Sequence[Finding], tokens: int) -> float:
    """Of the keep ratio, which is meant for guesses. The clearer the answer and the longer the text, the less."""
    return 1 - min(it.clarity for it in _deciding(findings)) * (1 - _CLEAR_PART * _shrinking(tokens))


def _shrinking(tokens: int) -> float:
    return float(min(1, _USUAL_TOKENS / tokens) ** _LENGTH_POWER)


def _deciding(findings: Sequence[Finding]) -> list[Finding]:
    return [it for it in findings if it.is_question] or [max(findings, key=lambda it: it.strength)]
