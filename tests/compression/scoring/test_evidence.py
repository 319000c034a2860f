"""What the ranking makes of words and of neighbouring sentences."""

import numpy as np
import pytest

from pflash.compression.scoring.evidence import Evidence
from pflash.compression.scoring.sentences import Sentences
from pflash.models.model_file import ModelFile
from pflash.prompt.prompt import Prompt


@pytest.fixture
def evidence_of(synthetic):
    tokenizer = ModelFile(synthetic("tiny-llama")).tokenizer

    def make(lines, question):
        """Each line is a segment."""
        parts = [tokenizer.encode(line)[0].tolist() for line in lines]
        prompt = Prompt.of_tokens([token for part in parts for token in part], tokenizer)
        cuts = np.cumsum([0, *map(len, parts)])
        return prompt, Evidence(prompt, cuts, np.ones(len(prompt), np.bool_), [question.encode()], lambda _: 1.0)

    return make


def test_of_too_many_mentions_the_best_two_count(evidence_of):
    lines = ["Nothing of the kind is said in this line.\n"] * 400
    lines[10:40] = ["The golden forest has a tall tree.\n"] * 30
    lines[25] = lines[31] = "The golden forest has a tall tree and an apple.\n"
    lines[200:380] = ["An apple fell.\n"] * 180
    prompt, evidence = evidence_of(lines, "golden forest tall tree apple")
    found = evidence.mentions(evidence.direct(0, np.full(len(prompt), 1 / len(prompt))), 0.25)
    assert [span.begin for span in found] == evidence.begins[[25, 31]].tolist()


def test_the_sentence_after_a_near_one_gains_more_than_the_one_before(evidence_of):
    prompt, evidence = evidence_of(["It was a day like the others.\n"] * 9, "What?")
    cosines = np.where(np.arange(9) == 4, 0.9, 0.5).astype(np.float32)
    chances = Sentences(prompt, evidence, evidence.edges).probabilities(cosines, np.ones(len(prompt)), np.ones(9))
    assert chances[4] > chances[5] > chances[3] > chances[2] == pytest.approx(chances[7])
