"""Layers that keep only a window, under all that the engine does with a sequence."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.engine.read_ahead import Reading
from pflash.engine.sampling import Sampling
from pflash.engine.scheduler import Scheduler
from pflash.engine.speculation.lookup import Lookup
from pflash.engine.speculation.pace import Pace
from pflash.errors import ModelError
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.disk import Disk
from support.decoding import DECODE, PREFILL, engine_of, feed, load, random_tokens

PROMPT = random_tokens(800).astype(np.int32)


def reply(engine, prompt=PROMPT):
    prefilled, seen = engine.prefill(prompt, [len(prompt) - 3], 12, Cancellation()), []
    list(engine.decode(prefilled, Sampling(temperature=0), 12, Cancellation(), watch=seen.append))
    return np.array(seen), prefilled


def test_only_the_layers_without_a_window_grow(synthetic):
    decoder = load_decoder(ModelFile(synthetic("tiny-gemma4", "q8_0")), _native.open_counting("cuda", False))
    sequence = decoder.new_sequence()
    for _ in range(20):
        _native.Pass(decoder, [_native.Feed(sequence, np.zeros(1024))], PREFILL).finish()
    layers, sliding_token, full_token = 2, 2 * 2 * 64 * 2, 2 * 1 * 128 * 2
    assert decoder.state_bytes_in_use == layers * (20 * 1024 * full_token + 2 * 256 * sliding_token)


def test_sequences_in_one_pass_keep_their_own_windows(synthetic, fastest):
    decoder, prompts = load(synthetic("tiny-gemma4-e"), fastest), (PROMPT[:530], PROMPT[530:], PROMPT[100:103])
    together, alone = ([decoder.new_sequence() for _ in prompts] for _ in range(2))
    _native.Pass(decoder, [_native.Feed(*it) for it in zip(together, prompts, strict=True)], PREFILL).finish()
    logits = _native.Pass(decoder, [_native.Feed(it, [5], 1) for it in together], DECODE).finish()
    for row, sequence, prompt in zip(logits, alone, prompts, strict=True):
        _native.Pass(decoder, [_native.Feed(sequence, prompt)], PREFILL).finish()
        np.testing.assert_allclose(row, feed(decoder, sequence, [5], DECODE)[0], atol=0.02)


def test_guesses_change_no_bit_where_the_ring_goes_round(synthetic, fastest, monkeypatch):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most)
    monkeypatch.setattr(Lookup, "guess", lambda self, count: [7] * count)
    path, prompt = synthetic("tiny-gemma4-moe", "q8_0"), PROMPT[:506]
    logits, prefilled = reply(engine_of(path, fastest, speculator="lookup"), prompt)
    assert prefilled.tally.guessed > prefilled.tally.accepted
    assert_array_equal(logits, reply(engine_of(path, fastest), prompt)[0])


def test_what_was_read_ahead_serves_from_memory_the_host_and_the_disk(synthetic, fastest, tmp_path):
    def engine_with(disk):
        return engine_of(synthetic("tiny-gemma4", "q8_0"), fastest, disk, chunk=300, disk_least_tokens=100)

    wanted, _ = reply(engine_with(None))
    engine = engine_with(disk := Disk(tmp_path, 10**9, 3600))
    while engine.ahead.step(Reading(PROMPT[:-3], [len(PROMPT) - 3]), 1, Cancellation()).left:
        pass
    disk.close(60)
    with engine.parked(), Scheduler().job() as job:
        engine.cache.spill_states(job, spare=99)
    for server in (engine, engine_with(disk := Disk(tmp_path, 10**9, 3600))):
        logits, prefilled = reply(server)
        assert prefilled.cached_tokens == len(PROMPT) - 3
        assert_array_equal(logits, wanted)
    disk.close(60)


def test_a_model_that_shares_keys_is_not_split(synthetic, cpu):
    with pytest.raises(ModelError, match="cannot be split over devices"):
        load_decoder(ModelFile(synthetic("tiny-gemma4-e")), _native.Placement([cpu.backend] * 2, [3]))
