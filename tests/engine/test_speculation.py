"""No speculator changes a reply, and each has its guesses accepted and rejected as constructed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.engine.sampling import Sampling
from pflash.engine.speculation.lookup import Lookup
from pflash.engine.speculation.pace import Costs, Pace
from pflash.errors import ModelError, SettingsError
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.runtime.cancellation import Cancellation
from support.constructed import WIDTH, with_prediction_block, with_successors
from support.decoding import DECODE, engine_of, feed, random_tokens, state_of
from support.gguf_editing import rewrite
from support.scripted import scripted_server

GREEDY = Sampling(temperature=0)


@pytest.fixture
def always_three(monkeypatch):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: min(3, most) if evidence else 0)


def reply(engine, prompt, count, sampling=GREEDY, raw=None):
    """Its tokens, the logits that each was drawn from, and how many were guessed and accepted."""
    prefilled = replace(engine.prefill(np.array(prompt, np.int32), [], count, Cancellation()), raw_prompt=raw)
    seen = []
    tokens = list(engine.decode(prefilled, sampling, count, Cancellation(), watch=seen.append))
    return tokens, np.array(seen), (prefilled.tally.guessed, prefilled.tally.accepted)


@pytest.fixture(scope="module")
def counting(synthetic, tmp_path_factory):
    """A target that counts up. Its prediction block and the draft believe that 100 follows 13, and 200 follows 20."""
    folder, source = tmp_path_factory.mktemp("counting"), synthetic("tiny-qwen35")
    mistaken = {13: 100, 20: 200}
    plain = with_successors(source, folder / "plain.gguf", lambda token: (token + 1) % WIDTH)
    draft = with_successors(source, folder / "draft.gguf", lambda token: mistaken.get(token, (token + 1) % WIDTH))
    joint = np.zeros((WIDTH, 2 * WIDTH))
    for token in range(WIDTH):
        joint[mistaken.get(token, token + 1) - 1, token] = 100
    return with_prediction_block(plain, folder / "target.gguf", joint), draft


@pytest.mark.setting("speculator", "draft")
@pytest.mark.parametrize(
    ("speculator", "tally"),
    [
        ("off", (0, 0)),
        # From 11: 12 13 x. From 14: 15 16 17. From 18: 19 20 x. From 21: 22 23 24. From 25: 26, and 27 is the last.
        ("draft", (13, 11)),
        ("mtp", (13, 11)),
        ("auto", (13, 11)),
        # From 11: 12 13 x. No phrase matches until 16: 17 18 19. From 20: x x x. From 23: 24 25 26.
        ("lookup", (12, 8)),
    ],
)
def test_known_guesses_are_accepted_and_rejected(counting, fastest, always_three, speculator, tally):
    target, draft = counting
    engine = engine_of(target, fastest, speculator=speculator, draft=draft if speculator == "draft" else None)
    engine._batcher._stepping = replace(engine._batcher._stepping, runs_ahead=False)  # or lookup starts a token later
    raw = np.array([9, 10, 11, 12, 13, 100, *range(14, 21), 200, *range(21, 40)], np.int32)  # only lookup reads it
    tokens, _, seen = reply(engine, [8, 9, 10], 17, raw=raw)
    assert (tokens, seen) == (list(range(11, 28)), tally)


@pytest.fixture(scope="module")
def predicting(seeded, tmp_path_factory):
    random = np.random.default_rng(0)
    joint, norms = random.normal(0, 0.05, (WIDTH, 2 * WIDTH)), random.normal(1, 0.3, (3, WIDTH))
    path = with_prediction_block(seeded("qwen35").gguf, tmp_path_factory.mktemp("mtp") / "model.gguf", joint, norms)
    return path, torch.tensor(joint).float(), torch.tensor(norms).float()


def test_the_prediction_block_follows_its_formula(seeded, predicting, fastest):
    (path, joint, norms), reference = predicting, seeded("qwen35").reference
    trunk, tokens = reference.model, random_tokens(41).tolist()

    def normed(rows, weight):
        return torch.nn.functional.rms_norm(rows, (WIDTH,), weight, 1e-6)

    def block_output(tokens, hidden):
        rows = torch.cat([normed(trunk.embed_tokens(torch.tensor(tokens)), norms[0]), normed(hidden, norms[1])], -1)
        rows, count = (rows @ joint.T)[None], len(tokens)
        angles = trunk.rotary_emb(rows, torch.arange(count)[None, None].expand(3, 1, count))
        causal = torch.full((count, count), -torch.inf).triu(1)[None, None]
        return normed(trunk.layers[3](rows, position_embeddings=angles, attention_mask=causal)[0, -1], norms[2])

    decoder = load_decoder(ModelFile(path), fastest.backend, predicts=True)
    sequence = decoder.new_sequence()
    feed(decoder, sequence, tokens[:30])
    feed(decoder, sequence, tokens[30:40], DECODE)
    with torch.no_grad():
        hidden = torch.cat([torch.zeros(1, WIDTH), trunk(torch.tensor([tokens[:40]])).last_hidden_state[0]])
        for guess in decoder.predict([(decoder.new_sequence(), 5), (sequence, tokens[40])], 6)[1]:
            output = block_output(tokens, hidden)
            logits = reference.lm_head(output)
            assert logits[guess] > logits.max() - 0.05
            tokens, hidden = [*tokens, guess], torch.cat([hidden, output[None]])


def test_guesses_and_kept_tokens_have_the_lag_that_an_image_leaves(predicting, fastest):
    """Attention sees only differences of positions, so one lag for all tokens changes nothing."""
    decoder, tokens = load_decoder(ModelFile(predicting[0]), fastest.backend, predicts=True), random_tokens(30)
    plain, lagging = decoder.new_sequence(), decoder.new_sequence()
    lagging.lags = {0: -500}
    for sequence in (plain, lagging):
        feed(decoder, sequence, tokens[:25])
        (trial := _native.Pass(decoder, [_native.Feed(sequence, tokens[25:], 1, tentative=True)], DECODE)).finish()
        trial.keep({0: 2})
    assert lagging.lags == {0: -500}
    assert decoder.predict([(lagging, 7)], 6) == decoder.predict([(plain, 7)], 6)


@pytest.mark.parametrize("kept", [1, 3, 6])
def test_tokens_that_are_not_kept_leave_no_trace(predicting, fastest, kept):
    decoder = load_decoder(ModelFile(predicting[0]), fastest.backend, kv=("q8_0", "q4_0"), predicts=True)
    tokens, wanted, other = random_tokens(262), decoder.new_sequence(), decoder.new_sequence()
    feed(decoder, wanted, tokens[:253])
    tried = wanted.fork()
    feeds = [
        _native.Feed(other, tokens[:3], 1, tentative=True),
        _native.Feed(tried, tokens[253:259], 6, tentative=True),
    ]
    (trial := _native.Pass(decoder, feeds, DECODE)).finish()
    assert decoder.states_in_use == 3  # none was copied for taking tokens back
    if kept > 1:
        trial.keep({1: 1})
    trial.keep({0: 2, 1: kept})
    for token in tokens[253 : 253 + kept]:
        feed(decoder, wanted, [token], DECODE)
    assert (other.length, tried.length) == (2, wanted.length)
    assert decoder.predict([(tried, 7)], 4) == decoder.predict([(wanted, 7)], 4)
    assert_array_equal(state_of(tried), state_of(wanted))
    assert_array_equal(feed(decoder, tried, tokens[259:], DECODE), feed(decoder, wanted, tokens[259:], DECODE))
    with pytest.raises(_native.NativeError, match="tentative"):
        trial.keep({0: 2})


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.3, seed=1, presence_penalty=0.1)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("speculator", ["lookup", "draft", "mtp"])
def test_every_logit_is_the_same_as_without_speculation(predicting, fastest, always_three, speculator, sampling):
    path, prompt = predicting[0], random_tokens(245)
    wanted, logits, _ = reply(engine_of(path, fastest), prompt, 30, sampling)
    engine = engine_of(path, fastest, speculator=speculator, draft=path if speculator == "draft" else None)
    spoilt = np.array([token + (index % 7 == 6) for index, token in enumerate(wanted)], np.int32)
    tokens, seen, (guessed, accepted) = reply(engine, prompt, 30, sampling, raw=spoilt)
    assert tokens == wanted and guessed > 0 and (accepted > 0 or speculator == "mtp")
    assert_array_equal(seen, logits)


def test_sampled_replies_keep_the_targets_distribution(counting, cpu, always_three):
    """At this temperature the count goes on about half of the time, and the guess is always that it does."""
    engine = engine_of(counting[0], cpu, speculator="mtp")
    tokens, logits, (guessed, accepted) = reply(engine, [30], 1200, Sampling(2.1, seed=3))
    chances = torch.tensor(logits / 2.1).softmax(-1).max(-1).values.numpy()
    went_on = np.sum(np.array(tokens) == logits.argmax(-1))
    assert abs(went_on - chances.sum()) < 4 * np.sqrt(np.sum(chances * (1 - chances)))
    assert 300 < accepted < guessed - 300


def test_lookup_stays_with_the_place_that_it_is_copying():
    lookup = Lookup([np.array([1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 5, 8], np.int32), np.array([0], np.int32)])
    assert [lookup.add(token) for token in (1, 2, 3, 4, 5)] == [0, 0, 1, 2, 3]
    assert lookup.guess(3) == [6, 7, 9]
    assert [lookup.add(token) for token in (1, 2, 3)][-1] == 1 and lookup.guess(2) == [4, 5]


def pace_with(cost):
    costs = Costs()
    for guesses in [0] * 3 + [2] * 15:
        costs.note(guesses, 1 + cost * guesses)
    return Pace(costs)


@pytest.mark.parametrize(
    ("cost", "right", "least", "most"), [(0.1, 7, 7, 7), (0.1, 1, 1, 4), (0.4, 0, 0.01, 0.05), (1, 7, 0.01, 0.05)]
)
def test_the_length_follows_what_pays(cost, right, least, most):
    pace, counts = pace_with(cost), []
    for _ in range(300):
        counts.append(count := pace.guesses(3, 7))
        pace.note(count, min(count, right))
    assert least <= np.mean(counts[100:]) <= most


def test_a_long_copy_gets_31_guesses_and_a_crowd_gets_fewer():
    def settled(right, streams):
        pace = pace_with(0.02)
        for _ in range(50):
            count = pace.guesses(3, 31, streams)
            pace.note(count, min(count, right))
        return count

    assert settled(31, 1) == 31 and settled(3, 16) < settled(3, 1) < 31


def test_acceptance_is_in_usage_and_metrics(counting, always_three):
    with scripted_server(counting[0]) as server:
        timings = server.ask("Hello.", max_tokens=9, logit_bias={}, extra_body={"ignore_eos": True}).usage.timings
        with server.open("/metrics") as page:
            metrics = page.read().decode()
    assert timings["draft_tokens"] > timings["accepted_draft_tokens"] > 0
    assert f'pflash_tokens_total{{kind="accepted"}} {timings["accepted_draft_tokens"]}.0' in metrics


def test_a_speculator_that_cannot_work_is_refused(synthetic, seeded, counting, cpu, tmp_path):
    damaged = rewrite(counting[0], tmp_path / "damaged.gguf", tensors={"blk.8.nextn.hnorm.weight": None})
    for path, flags, message in (
        (synthetic("tiny-llama"), {"speculator": "mtp"}, "no multi-token-prediction block"),
        (damaged, {"speculator": "mtp"}, r"blk\.8\.nextn\.hnorm\.weight is missing"),
        (damaged, {"speculator": "draft"}, "needs --draft MODEL"),
        (damaged, {"speculator": "draft", "draft": seeded("llama").gguf}, "vocabularies differ"),
    ):
        with pytest.raises((ModelError, SettingsError), match=message):
            engine_of(path, cpu, **flags)
