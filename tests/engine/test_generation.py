import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from pflash.engine.sampling import Sampler, Sampling
from pflash.errors import PflashError
from pflash.runtime.cancellation import Cancellation, CancelledError
from support.decoding import CancelledAfter, engine_of, random_tokens

GREEDY = Sampling(temperature=0)


def pick(sampler, logits):
    sampler.note(token := sampler.order().draw(logits))
    return token


@pytest.mark.parametrize("chunk_tokens", [7, 50, None])
def test_greedy_generation_equals_that_of_transformers(seeded, device, chunk_tokens):
    model, prompt = seeded("qwen35"), random_tokens(50)
    wanted = model.reference.generate(torch.tensor(prompt)[None], max_new_tokens=8, do_sample=False)[0, 50:].tolist()
    engine = engine_of(model.gguf, device, chunk=chunk_tokens)
    assert list(engine.decode(engine.prefill(prompt, [45], 8, Cancellation()), GREEDY, 8, Cancellation())) == wanted


def test_prefill_stops_between_chunks(synthetic, cpu):
    prompt = np.append(random_tokens(20), [10**6] * 5)  # the third chunk would fail if it ran
    with pytest.raises(CancelledError):
        engine_of(synthetic("tiny-llama"), cpu, chunk=10).prefill(prompt, [], 1, CancelledAfter(2))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.7), (1, 8, 0.8), (1, 0, 0)]
)
def test_samples_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 1.5, 20).astype(np.float32)
    warped = torch.tensor(logits)[None]
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    wanted = warped.softmax(-1)[0].numpy()

    sampler, draws = Sampler(Sampling(temperature, top_p, top_k, seed=1)), 40000
    shares = np.bincount([pick(sampler, logits) for _ in range(draws)], minlength=20) / draws
    assert (np.abs(shares - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / draws)).all()


def test_broken_logits_are_an_error():
    with pytest.raises(PflashError, match="not finite"):
        pick(Sampler(GREEDY), np.array([1, np.nan, 3], np.float32))


def test_min_p_leaves_the_tokens_that_transformers_leaves():
    logits = np.random.default_rng(0).normal(0, 1.5, 20).astype(np.float32)
    left = MinPLogitsWarper(0.2)(None, torch.tensor(logits)[None])[0].isfinite().nonzero().flatten().tolist()
    sampler = Sampler(Sampling(min_p=0.2, seed=1))
    assert sorted({pick(sampler, logits) for _ in range(500)}) == left


def test_the_repetition_penalty_is_that_of_transformers():
    rows, wanted = np.random.default_rng(0).normal(0, 1, (30, 6)).astype(np.float32), []
    for row in rows:
        earlier = torch.tensor([wanted[-3:]], dtype=torch.long)
        wanted.append(int(RepetitionPenaltyLogitsProcessor(3.0)(earlier, torch.tensor(row)[None]).argmax()))
    sampler = Sampler(Sampling(temperature=0, repetition_penalty=3, rep_window=3))
    assert [pick(sampler, row) for row in rows] == wanted != rows.argmax(1).tolist()


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 0, 1, 0]),
        ({"logit_bias": {2: 9}}, [2] * 5),
    ],
)
def test_additive_penalties_and_bias(fields, wanted):
    sampler = Sampler(Sampling(temperature=0, **fields))
    assert [pick(sampler, np.array([3, 2, -5], np.float32)) for _ in range(5)] == wanted
