import numpy as np
import pytest

from pflash.prompt.prompt import Span
from pflash.scoring.lexical import Lexicon
from support.prompts import renderer


def mass_of(text, asked):
    """Digits and punctuation are one token each, and the last `asked` of them are the question."""
    tokens, _ = renderer().tokenizer.encode(text)
    assert len(tokens) == len(text)
    question = Span(len(text) - asked, len(text))
    return Lexicon(renderer().tokenizer).mass(tokens, [question], np.arange(len(text)) < question.begin)


def test_a_rare_term_lifts_its_neighbours_by_the_root_of_its_rarity():
    mass = mass_of("0" * 200 + "7" + "0" * 288 + "7", asked=1)
    wanted = np.ones(490)
    wanted[176:225] = (490 / 49) ** 0.5
    wanted[-1] = 0
    assert mass == pytest.approx(wanted / wanted.sum())


def test_punctuation_and_terms_that_stand_everywhere_are_no_evidence():
    mass = mass_of("0" * 200 + "?" + "0" * 200 + "0?", asked=2)
    assert mass[:-2] == pytest.approx(np.full(401, 1 / 401))
