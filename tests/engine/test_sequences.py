"""Snapshots, ragged batches and passes that yield."""

from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from support.decoding import DECODE, PREFILL, all_logits, feed, load, random_tokens, state_of, worst_row_error


@pytest.fixture
def decoder(synthetic, device):
    return load(synthetic("tiny-qwen35", "q4_k"), device)


def prefilled(decoder, length, seed=0):
    sequence = decoder.new_sequence()
    _native.Pass(decoder, [_native.Feed(sequence, random_tokens(length, seed=seed))], PREFILL).finish()
    return sequence


@pytest.mark.parametrize("spilled", [False, True])
def test_a_snapshot_continues_exactly_as_the_original_did(decoder, spilled):
    sequence, continuation = prefilled(decoder, 70), random_tokens(9, seed=1)
    snapshot = sequence.fork()
    if spilled:
        snapshot.spill()
    wanted = feed(decoder, sequence, continuation)
    feed(decoder, snapshot.fork(), random_tokens(20, seed=2))  # a branch that must leave no trace

    assert (snapshot.length, sequence.length) == (70, 79)
    assert_array_equal(feed(decoder, snapshot, continuation), wanted)
    assert_array_equal(feed(decoder, snapshot, [5], DECODE), feed(decoder, sequence, [5], DECODE))


def test_a_sequence_moves_in_slices_that_cut_across_pages_and_stages(synthetic, fastest):
    decoder = load_decoder(ModelFile(synthetic("tiny-qwen35", "q4_k")), _native.Placement([fastest.backend] * 2, [5]))
    sequence, continuation, size = prefilled(decoder, 300), random_tokens(9, seed=1), 100_003
    wanted, total = feed(decoder, sequence.fork(), continuation), _native.bytes_held([sequence])
    calls = next(calls for calls in count(1) if sequence.spill(pages_too=True, most_bytes=size))
    assert total // size <= calls <= total // size + 1 and decoder.state_bytes_in_use == 0
    assert next(calls for calls in count(1) if sequence.bring_back(size)) == calls
    assert_array_equal(feed(decoder, sequence, continuation), wanted)


def test_a_move_that_is_half_done_leaves_no_trace(synthetic, fastest):
    decoder = load(synthetic("tiny-qwen35", "q4_k"), fastest)
    sequence, twin, tokens = prefilled(decoder, 70), prefilled(decoder, 70), random_tokens(9, seed=1)
    assert not sequence.spill(most_bytes=decoder.recurrent_bytes // 2)
    fork = sequence.fork()
    for it in (sequence, twin, fork):
        feed(decoder, it, tokens)
    for it in (sequence, fork):
        assert it.spill() and not it.bring_back(1000)
        assert_array_equal(state_of(it.fork()), state_of(twin))
        assert_array_equal(feed(decoder, it, [5], DECODE), feed(decoder, twin.fork(), [5], DECODE))


def test_forks_share_memory_until_they_differ(synthetic, cpu):
    decoder = load(synthetic("tiny-qwen35"), cpu)
    page = 256 * decoder.kv_bytes_per_token
    sequence = prefilled(decoder, 600)
    state = decoder.state_bytes_in_use - 3 * page
    fork = sequence.fork()
    assert state > 0
    assert decoder.state_bytes_in_use == 3 * page + state

    feed(decoder, fork, [1], DECODE)
    assert decoder.state_bytes_in_use == 4 * page + 2 * state
    fork.spill()
    assert decoder.state_bytes_in_use == 4 * page + state
    del sequence, fork
    assert decoder.state_bytes_in_use == 0


def test_a_decoded_row_does_not_depend_on_its_batch(decoder):
    sequences = [prefilled(decoder, count, seed=count) for count in (5, 66, 31)]
    steps = [[7], [8, 9, 10], [11]]
    twins = [sequence.fork() for sequence in sequences]
    for _ in range(3):  # a GPU runs the first step, records the second and replays the third
        feeds = [_native.Feed(sequence, tokens, len(tokens)) for sequence, tokens in zip(sequences, steps, strict=True)]
        together = _native.Pass(decoder, feeds, DECODE).finish()
        alone = [
            feed(decoder, twin, [token], DECODE) for twin, tokens in zip(twins, steps, strict=True) for token in tokens
        ]
        assert_array_equal(together, np.concatenate(alone))


def test_a_ragged_prefill_gives_each_sequence_its_own_logits(decoder):
    prompts = [random_tokens(count, seed=count) for count in (40, 3, 67)]
    together = _native.Pass(
        decoder, [_native.Feed(decoder.new_sequence(), tokens, 3) for tokens in prompts], PREFILL
    ).finish()
    alone = np.concatenate([all_logits(decoder, tokens)[-3:] for tokens in prompts])
    assert worst_row_error(together, alone) < 2e-2


def test_another_pass_can_run_between_two_blocks(decoder):
    tokens, sequence = random_tokens(50), decoder.new_sequence()
    paused = _native.Pass(decoder, [_native.Feed(sequence, tokens, len(tokens))], PREFILL)
    paused.run_until(3)
    all_logits(decoder, random_tokens(80, seed=1), decoded=2)
    with pytest.raises(_native.NativeError, match="has not finished"):
        sequence.fork()
    assert_array_equal(paused.finish(), all_logits(decoder, tokens))


@pytest.mark.parametrize(
    ("tokens", "logit_rows", "message"),
    [
        ([2048], 1, "outside the vocabulary"),
        ([-1], 1, "outside the vocabulary"),
        ([], 0, "at least one token"),
        ([1], 2, "more rows"),
    ],
)
def test_a_bad_feed_is_refused_and_harms_nothing(synthetic, cpu, tokens, logit_rows, message):
    decoder = load(synthetic("tiny-qwen35"), cpu)
    sequence = decoder.new_sequence()
    with pytest.raises(_native.NativeError, match=message):
        _native.Pass(decoder, [_native.Feed(sequence, tokens, logit_rows)], PREFILL)
    assert_array_equal(feed(decoder, sequence, [1, 2]), all_logits(decoder, [1, 2]))
