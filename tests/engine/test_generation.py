import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from pflash.cancellation import Cancellation, CancelledError
from pflash.engine.engine import Engine
from pflash.engine.reply_text import ReplyText
from pflash.engine.sampling import Sampler, Sampling
from pflash.errors import PflashError, SettingsError
from pflash.models.model_file import ModelFile
from support.decoding import CancelledAfter, random_tokens

GREEDY = Sampling(temperature=0)


@pytest.mark.parametrize("chunk_tokens", [7, 50, None])
def test_greedy_generation_equals_that_of_transformers(seeded, device, chunk_tokens):
    model, prompt = seeded("qwen35"), random_tokens(50)
    wanted = model.reference.generate(torch.tensor(prompt)[None], max_new_tokens=8, do_sample=False)[0, 50:].tolist()
    engine = Engine(ModelFile(model.gguf), device, chunk_tokens)
    assert list(engine.decode(engine.prefill(prompt, [45], 8, Cancellation()), GREEDY, 8, Cancellation())) == wanted


def test_prefill_stops_between_chunks(synthetic, cpu):
    prompt = np.append(random_tokens(20), [10**6] * 5)  # the third chunk would fail if it ran
    with pytest.raises(CancelledError):
        Engine(ModelFile(synthetic("tiny-llama")), cpu, 10).prefill(prompt, [], 1, CancelledAfter(2))


def test_a_context_that_cannot_fit_is_refused(synthetic, cpu):
    engine = Engine(ModelFile(synthetic("tiny-llama")), cpu)
    assert (engine.usable_context(None), engine.usable_context(100)) == (32768, 100)
    with pytest.raises(SettingsError, match=r"--max-ctx 1000000000000 needs .* tokens fit"):
        engine.usable_context(10**12)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.7), (1, 8, 0.8), (1, 0, 0)]
)
def test_samples_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 1.5, 20).astype(np.float32)
    warped = torch.tensor(logits)[None]
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    wanted = warped.softmax(-1)[0].numpy()

    sampler, draws = Sampler(Sampling(temperature, top_p, top_k, seed=1)), 5000
    shares = np.bincount([sampler.pick(logits) for _ in range(draws)], minlength=20) / draws
    assert (np.abs(shares - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / draws)).all()


def test_broken_logits_are_an_error():
    with pytest.raises(PflashError, match="not finite"):
        Sampler(GREEDY).pick(np.array([1, np.nan, 3], np.float32))


@given(
    text=st.text("ab語👍", max_size=20),
    stops=st.lists(st.text("ab語", min_size=1, max_size=3), max_size=1),
    step=st.integers(1, 5),
)
def test_streamed_text_ends_before_the_stop_string_whatever_the_pieces(text, stops, step):
    reply, data, sent = ReplyText(stops), text.encode(), ""
    for start in range(0, len(data), step):
        sent += reply.add(data[start : start + step], final=start + step >= len(data))
        if reply.stopped:
            break
    assert sent == (text.partition(stops[0])[0] if stops else text)
    assert reply.stopped == any(stop in text for stop in stops)
