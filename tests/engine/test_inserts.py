"""Rows that are fed as embeddings, and the rotary positions of a grid of them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from pflash import _native
from support.decoding import DECODE, PREFILL, feed, load, random_tokens, worst_row_error

WIDTH, PLACEHOLDER = 256, 7
GRIDS = {5: (3, 8), 29: (6, 2), 50: (4, 4)}  # rows and columns, by position. The first two touch
TOKENS = random_tokens(80)
VALUES = np.random.default_rng(1).normal(0, 0.06, (len(TOKENS), WIDTH)).astype(np.float32)


def grids_on(device):
    embeddings = _native.Embeddings(device.backend, VALUES)
    return [_native.Insert(embeddings, at, high * wide, at, PLACEHOLDER, wide) for at, (high, wide) in GRIDS.items()]


def fed(decoder, sequence, tokens, inserts, phase=PREFILL):
    return _native.Pass(decoder, [_native.Feed(sequence, tokens, len(tokens), inserts=inserts)], phase).finish()


def wanted_logits(reference):
    with torch.no_grad():
        rows, positions, index = reference.model.embed_tokens(torch.tensor(TOKENS)), [], 0
        while index < len(TOKENS):
            high, wide = GRIDS.get(index, (1, 1))
            if index in GRIDS:
                rows[index : index + high * wide] = torch.tensor(VALUES[index : index + high * wide])
            start = np.max(positions, initial=-1) + 1
            positions += [(start, start + row, start + column) for row in range(high) for column in range(wide)]
            index += high * wide
        axes = torch.tensor(positions, dtype=torch.long).T[:, None]
        return reference(inputs_embeds=rows[None], position_ids=axes).logits[0].numpy()


@pytest.mark.parametrize("cuts", [(), (11, 29, 52)], ids=["whole", "cut within grids"])
def test_grids_agree_with_transformers(seeded, fastest, cpu, cuts):
    model, tokens = seeded("qwen35"), TOKENS.copy()
    decoder, inserts = load(model.gguf, fastest), grids_on(cpu if cuts else fastest)
    tokens[5:41] = -12345
    sequence, logits = decoder.new_sequence(), []
    for chunk in np.split(tokens[:70], list(cuts)):
        logits.append(fed(decoder, sequence := sequence.fork(), chunk, inserts))
    logits += [feed(decoder, sequence, [token], DECODE) for token in tokens[70:]]
    assert worst_row_error(np.concatenate(logits), wanted_logits(model.reference)) < (2e-2 if fastest.is_gpu else 5e-3)


def test_a_prefix_forgets_the_grids_after_it(seeded, cpu):
    decoder = load(seeded("llama").gguf, cpu)
    whole, start = decoder.new_sequence(), decoder.new_sequence()
    fed(decoder, whole, TOKENS, grids_on(cpu))
    fed(decoder, start, TOKENS[:45], grids_on(cpu))
    assert whole.lags == {29: 16, 41: 22, 66: 34} and whole.prefix(45).lags == {29: 16, 41: 22}
    assert_array_equal(feed(decoder, whole.prefix(45), TOKENS), feed(decoder, start, TOKENS))


@pytest.mark.parametrize(
    ("arguments", "phase", "problem"),
    [
        ([(78, 4, 0, 0)], PREFILL, "outside its embeddings"),
        ([(0, 4, 0, 512)], PREFILL, "outside the vocabulary"),
        ([(0, 4, 0, 0, 3)], PREFILL, "does not fill its grid"),
        ([(0, 4, 0, 0), (0, 4, 3, 0)], PREFILL, "overlap"),
        ([(0, 4, 6, 0, 0, True)], PREFILL, "must share a feed"),
        ([(0, 4, 0, 0)], DECODE, "can only be prefilled"),
    ],
)
def test_wrong_inserts_are_refused(seeded, cpu, arguments, phase, problem):
    decoder, embeddings = load(seeded("llama").gguf, cpu), _native.Embeddings(cpu.backend, VALUES)
    with pytest.raises(_native.NativeError, match=problem):
        fed(decoder, decoder.new_sequence(), TOKENS[:8], [_native.Insert(embeddings, *it) for it in arguments], phase)
