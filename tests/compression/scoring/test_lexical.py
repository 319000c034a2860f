import numpy as np
import pytest

from pflash.compression.scoring.lexical import Lexicon
from pflash.prompt.prompt import Span
from support.prompts import renderer


def mass_of(text, asked):
    """Digits and punctuation are one token each, and the last `asked` of them are the question."""
    tokens, _ = renderer().tokenizer.encode(text)
    assert len(tokens) == len(text)
    question = Span(len(text) - asked, len(text))
    return Lexicon(renderer().tokenizer).mass(tokens, [question], np.arange(len(text)) < question.begin)


def test_a_term_lifts_its_neighbours_by_its_rarity_here_and_in_the_vocabulary():
    length = 490
    mass = mass_of("0" * 26 + "7" + "0" * (length - 28) + "7", asked=1)
    terms_before_it = 7  # of the bytes before "7", only the digits are words
    wanted = np.ones(length)
    wanted[2:51] = min(length / 49, 1 + terms_before_it / 300) ** (1 / 1.5)
    wanted[-1] = 0
    assert mass == pytest.approx(wanted / wanted.sum())


def test_a_word_that_stands_nearly_everywhere_counts_for_less():
    tokenizer = renderer().tokenizer
    (word,), (filler,) = tokenizer.encode("Zz")[0], tokenizer.encode("0")[0]
    tokens = np.array([filler] * 26 + [word] + [filler] * 32 + [word])
    mass = Lexicon(tokenizer).mass(tokens, [Span(59, 60)], np.arange(60) < 59)
    assert mass[26] / mass[0] == pytest.approx((60 / 49) ** (1 / 1.5))


def test_punctuation_and_terms_that_stand_everywhere_are_no_evidence():
    mass = mass_of("0" * 200 + "?" + "0" * 200 + "0?", asked=2)
    assert mass[:-2] == pytest.approx(np.full(401, 1 / 401))
