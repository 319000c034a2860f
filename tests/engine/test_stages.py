"""A model that is split over several back ends, or keeps a part on the host, against the same model in one piece."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from luce_server.assembly import open_engine
from luce_server.launch import Launch
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.engine.read_ahead import Reading
from pflash.engine.sampling import Sampling
from pflash.engine.scheduler import Scheduler
from pflash.engine.speculation.pace import Pace
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.placement import shared_out
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.devices import open_device
from pflash.runtime.disk import Disk
from support.constructed import with_prediction_block
from support.decoding import (
    DECODE,
    PREFILL,
    CancelledAfter,
    all_logits,
    feed,
    load,
    random_tokens,
    state_of,
    worst_row_error,
)

PROMPT = random_tokens(700).astype(np.int32)


@pytest.fixture
def kind(fastest):
    return f"{_native.GPU_BACKEND}:0" if fastest.is_gpu else "cpu"


@pytest.fixture
def engine_on(kind):
    def make(path, stages, disk=None, **flags):
        given = {"device": ",".join([kind] * stages), "max_context": 1024, "chunk": 64, "speculator": "off"} | flags
        settings = resolve_settings({name: str(value) for name, value in given.items()} | {"threads": "1"})
        launch, devices, plan = Launch.of(str(path), settings).planned()
        return open_engine(launch, plan, devices, dict.fromkeys(devices, Scheduler()), disk)

    return make


def reply(engine, prompt=PROMPT):
    """The logits of each of its tokens, and what was counted."""
    prefilled, seen = engine.prefill(prompt, [len(prompt) - 3], 12, Cancellation()), []
    list(engine.decode(prefilled, Sampling(temperature=0), 12, Cancellation(), watch=seen.append))
    return np.array(seen), prefilled


@pytest.mark.parametrize("preset", ["tiny-llama", "tiny-qwen35moe", "tiny-gemma4"])
def test_stages_give_the_same_bits_and_so_does_parking_them(synthetic, engine_on, preset):
    wanted, _ = reply(engine_on(synthetic(preset, "q8_0"), 1))
    assert_array_equal(reply(engine_on(synthetic(preset, "q8_0"), 2, tensor_split="3,1"))[0], wanted)
    engine = engine_on(synthetic(preset, "q8_0"), 3)
    assert_array_equal(reply(engine)[0], wanted)
    with engine.parked(), Scheduler().job() as job:
        engine.cache.spill_states(job, spare=99)
    logits, again = reply(engine)
    assert again.cached_tokens == len(PROMPT) and len(engine._decoder.stage_ends) == 3
    assert_array_equal(logits, wanted)


def test_guesses_are_taken_back_in_every_stage(synthetic, engine_on, tmp_path, monkeypatch):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: min(3, most))
    source = synthetic("tiny-qwen35moe")
    width = ModelFile(source).shape.width
    joint = np.random.default_rng(0).normal(0, 0.05, (width, 2 * width))
    path = with_prediction_block(source, tmp_path / "target.gguf", joint)
    logits, prefilled = reply(engine_on(path, 3, speculator="mtp"), PROMPT[:100])
    assert prefilled.tally.guessed > prefilled.tally.accepted
    assert_array_equal(logits, reply(engine_on(path, 1), PROMPT[:100])[0])


def test_guesses_are_taken_back_in_blocks_on_the_host(synthetic, kind, cpu):
    """A tentative pass keeps all blocks' projections side by side, so each comes back into the middle of its rows."""
    where = _native.Placement([open_device(kind, 1).backend], [], cpu.backend, 6)
    decoder = load_decoder(ModelFile(synthetic("tiny-qwen35", "q8_0")), where)
    tried, wanted = decoder.new_sequence(), decoder.new_sequence()
    guessing = _native.Pass(decoder, [_native.Feed(tried, PROMPT[:5], 5, tentative=True)], DECODE)
    assert_array_equal(guessing.finish()[:3], np.concatenate([feed(decoder, wanted, [t], DECODE) for t in PROMPT[:3]]))
    guessing.keep({0: 3})
    assert_array_equal(state_of(tried), state_of(wanted))


def test_what_stages_read_ahead_and_saved_opens_in_one_stage(synthetic, engine_on, tmp_path):
    path, prompt = synthetic("tiny-qwen35", "q8_0"), random_tokens(1100).astype(np.int32)
    disk = Disk(tmp_path, 10**9, 3600)
    split = engine_on(path, 3, disk, max_context=2048)
    while split.ahead.step(Reading(prompt[:-3], [len(prompt) - 3]), 1, Cancellation()).left:
        pass
    wanted, prefilled = reply(split, prompt)
    assert prefilled.cached_tokens == len(prompt) - 3
    disk.close(60)
    logits, prefilled = reply(engine_on(path, 1, disk := Disk(tmp_path, 10**9, 3600), max_context=2048), prompt)
    disk.close(60)
    assert prefilled.cached_tokens >= len(prompt) - 3
    assert_array_equal(logits, wanted)


def test_a_cancelled_prefill_finishes_the_chunks_that_it_began(synthetic, engine_on):
    engine = engine_on(synthetic("tiny-qwen35", "q8_0"), 2)
    with pytest.raises(CancelledError):
        engine.prefill(PROMPT, [], 1, CancelledAfter(20))
    logits, prefilled = reply(engine)
    assert 0 < prefilled.cached_tokens < 640 and prefilled.cached_tokens % 64 == 0
    assert_array_equal(logits, reply(engine_on(synthetic("tiny-qwen35", "q8_0"), 1))[0])


def test_a_pass_cannot_overtake_its_leader(synthetic, cpu):
    decoder = load(synthetic("tiny-qwen35"), cpu)
    feeds = [_native.Feed(decoder.new_sequence(), PROMPT[:8])]
    leader = _native.Pass(decoder, feeds, PREFILL)
    follower = _native.Pass(decoder, feeds, PREFILL, leader)
    leader.run_until(2)
    follower.run_until(2)
    for too_soon in (lambda: follower.run_until(3), follower.finish):
        with pytest.raises(_native.NativeError, match="cannot overtake"):
            too_soon()
    with pytest.raises(_native.NativeError, match="only follow the last pass"):
        _native.Pass(decoder, feeds, PREFILL, leader)


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-qwen35moe", "tiny-gemma4-moe", "tiny-gemma4-e"])
def test_blocks_on_the_host_take_no_device_memory_between_passes(synthetic, kind, cpu, preset):
    model, tokens = ModelFile(synthetic(preset, "q8_0")), PROMPT[:140]
    whole, part = open_device(kind, 1), open_device(kind, 1)
    plain = load_decoder(model, whole.backend)
    hosted = load_decoder(model, _native.Placement([part.backend], [], cpu.backend, model.shape.blocks - 1))
    wanted, got = (all_logits(decoder, tokens, cuts=[128], decoded=4) for decoder in (plain, hosted))
    assert_array_equal(got[:128], wanted[:128])  # the weights came to these rows
    if whole.is_gpu:  # the others went to the CPU, which rounds otherwise
        assert np.median([worst_row_error(*rows) for rows in zip(got[128:], wanted[128:], strict=True)]) < 0.05
    else:
        assert_array_equal(got, wanted)
    parts = "ffn_" if model.shape.experts else "(ffn|attn|ssm)_"
    hosted_names = rf"blk\.[0-{model.shape.blocks - 2}]\.{parts}"
    direct, replayed = (all_logits(hosted, tokens[:8], decoded=6) for _ in range(2))  # a card records the fourth step
    assert_array_equal(replayed, direct)
    on_host = sum(tensor.data.nbytes for name, tensor in model.tensors.items() if re.match(hosted_names, name))
    assert whole.backend.used_bytes - part.backend.used_bytes > 0.9 * on_host


@pytest.mark.parametrize(
    ("blocks", "shares", "counts"), [(64, [3, 1], (48, 16)), (4, [1000, 1, 1], (2, 1, 1)), (4, [1, 1, 99], (1, 1, 2))]
)
def test_every_stage_gets_a_block(blocks, shares, counts):
    assert shared_out(blocks, shares) == counts
