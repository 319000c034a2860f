"""Snapshots of the target, in memory and on disk."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.engine.prefix_cache import PrefixCache
from pflash.engine.sampling import Sampling
from pflash.engine.scheduler import Priority, Scheduler
from pflash.engine.snapshot import Snapshot
from pflash.prompt.chat import parse_chat
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Disk
from support.decoding import CancelledAfter, engine_of, feed, worst_row_error
from support.prompts import conversation, prompt_of, real_template, renderer
from support.talks import document
from support.waiting import wait_until

SYSTEM = ("system", document(8, "rule"))
FIRST = (*SYSTEM, "user", document(15))
SECOND = (*FIRST, "assistant", "Yes.", "user", document(8, "more"))


@pytest.fixture
def engine_for(synthetic, cpu):
    def make(preset="tiny-qwen35", device=cpu, disk=None, chunk=None, type_name="f16", **flags):
        return engine_of(synthetic(preset, type_name), device, disk, chunk=chunk, **{"disk_least_tokens": 100} | flags)

    return make


def prefill(engine, turns, cancellation=None):
    prompt = prompt_of(*turns) if isinstance(turns, tuple) else turns
    return engine.prefill(prompt.tokens, prompt.boundaries(), 1, cancellation or Cancellation())


def add_with_room(cache, decoder, tokens):
    feed(decoder, sequence := decoder.new_sequence(), tokens)
    with Scheduler().job() as job, cache.expecting(job, 1, len(tokens)):
        cache.add(Snapshot(tokens, sequence, None))


@pytest.mark.parametrize(("is_on_gpu", "kept"), [(False, [2, 50, 60, 3]), (True, [50, 60])])
def test_a_gpu_drops_a_state_that_is_quicker_to_make_again_than_to_move(engine_for, is_on_gpu, kept):
    decoder = engine_for()._decoder
    cache = PrefixCache(decoder, 9, 1 << 30, 1, None, is_on_gpu)
    for prompt in (prompts := [np.full(n, n, np.int32) for n in (2, 50, 60, 3)]):
        add_with_room(cache, decoder, prompt)
    assert [len(prompt) for prompt in prompts if cache.restorable(prompt)] == kept and decoder.states_in_use == 1


def test_a_large_state_is_not_moved_if_a_snapshot_just_before_it_stays(engine_for, monkeypatch):
    monkeypatch.setattr("pflash.engine.prefix_cache._SLOW_TO_SPILL", 0)
    decoder = engine_for("tiny-gemma4")._decoder
    monkeypatch.setattr("pflash.engine.prefix_cache._BYTES_SPILLED_PER_TOKEN", decoder.recurrent_bytes // 10)
    cache, tokens = PrefixCache(decoder, 9, 1 << 30, 1, None, True), np.arange(40, dtype=np.int32)
    for length in (20, 26, 32, 35, 40):
        add_with_room(cache, decoder, tokens[:length])
    assert [cache.restorable(tokens[:length]) for length in (20, 26, 32, 35, 40)] == [20, 20, 32, 32, 40]


def test_nothing_moves_if_the_device_has_a_state_for_every_slot(engine_for):
    engine = engine_for(cache_slots="1")
    for turns in (FIRST, SECOND):
        prefill(engine, turns)
        engine.tidy()
        assert engine._decoder.states_in_use == len(engine.cache) == 1


def test_the_oldest_states_go_when_the_host_has_no_room(engine_for):
    decoder = engine_for("tiny-gemma4")._decoder
    cache = PrefixCache(decoder, 9, 1 << 30, 1, spilled_bytes=2 * decoder.recurrent_bytes + 1)
    prompts = [np.full(n, n, np.int32) for n in range(1, 6)]
    for prompt in prompts:
        feed(decoder, sequence := decoder.new_sequence(), prompt)
        cache.add(Snapshot(prompt, sequence, None))
    assert [cache.restorable(prompt) for prompt in prompts] == [0, 0, 3, 4, 5]


def history_tokens(*turns):
    return len(prompt_of(*turns)) - len(renderer().tokenizer.encode("assistant\n")[0]) - 1


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])
def test_ten_turns_prefill_only_what_was_appended_and_agree_with_no_cache(engine_for, device, preset):
    cached, uncached = engine_for(preset, device), engine_for(preset, device, cache_slots="0")
    turns, expected = ("user", "Hello."), 0
    for number in range(10):
        result, wanted = prefill(cached, turns), prefill(uncached, turns)
        assert (result.cached_tokens, wanted.cached_tokens) == (expected, 0)
        assert worst_row_error(result.logits, wanted.logits) < 2e-2
        cached.tidy()
        expected, turns = history_tokens(*turns), (*turns, "assistant", "Yes.", "user", f"And {number}?")


@pytest.mark.parametrize("move", ["before a snapshot", "after a reply", "back", "to the disk", "from the disk"])
def test_a_running_reply_goes_on_while_a_state_moves(engine_for, monkeypatch, tmp_path, move):
    """Each of its steps is counted at the moment of each slice, so nothing is timed."""
    disk, steps_at_slices, steps = Disk(tmp_path, 10**9, 3600) if "disk" in move else None, [], []
    if move == "from the disk":
        saved_to(tmp_path, engine_for, FIRST)
    engine = engine_for(disk=disk)
    engine.cache._device_states = 3 if move == "after a reply" else 1
    for module in ("prefix_cache", "promises", "saved_snapshots"):
        monkeypatch.setattr(f"pflash.engine.{module}.SLICE_BYTES", engine._decoder.recurrent_bytes // 4 + 1)
    monkeypatch.setattr("pflash.engine.scheduler.SLICE_SECONDS", 0)
    monkeypatch.setattr("pflash.engine.scheduler._GATHERING_SECONDS", 0)
    running = prefill(engine, ("user", "Go on."))
    if not disk:
        prefill(engine, FIRST)
    if move == "back":
        prefill(engine, ("user", "Another."))
    name = {"back": "bring_back", "to the disk": "read_block", "from the disk": "write_block"}.get(move, "spill")
    copy, state_bytes = getattr(_native.Sequence, name), engine._decoder.recurrent_bytes

    def counted(sequence, *arguments, **options):
        is_state = sequence.block_bytes(arguments[0]) == state_bytes if disk else sequence.length > 100
        is_state &= engine._scheduler._running.priority != Priority.DECODE  # a CPU moves a whole prompt's at once
        if is_state and not (move == "back" and sequence.has_state_on_device):
            steps_at_slices.append(len(steps))
            wait_until(lambda: any(job.priority == Priority.DECODE for job in set(engine._scheduler._waiting)))
        return copy(sequence, *arguments, **options)

    monkeypatch.setattr(_native.Sequence, name, counted)
    with closing(engine.decode(running, Sampling(), 8000, Cancellation(), watch=steps.append)) as tokens:
        next(tokens), next(tokens)
        if move == "after a reply":
            engine.tidy()
        else:
            prefill(engine, ("user", document(5, "new")) if move == "before a snapshot" else FIRST)
        if disk:
            disk.close(60)
    assert len(set(steps_at_slices[:4])) == 4, steps_at_slices


def test_a_repeat_a_fork_an_edit_and_a_new_chat_each_find_their_snapshot(engine_for):
    engine = engine_for()
    first, repeated = prefill(engine, SECOND), prefill(engine, SECOND)
    assert (first.cached_tokens, repeated.cached_tokens) == (0, len(prompt_of(*SECOND)))
    assert_array_equal(repeated.logits, first.logits)
    assert prefill(engine, (*SECOND[:-1], "Edited.")).cached_tokens == history_tokens(*SECOND[:-2])
    assert prefill(engine, (*SECOND, "assistant", "One fork.", "user", "?")).cached_tokens == history_tokens(*SECOND)
    assert prefill(engine, (*SECOND, "assistant", "Another.", "user", "?")).cached_tokens == history_tokens(*SECOND)
    assert prefill(engine, (*SYSTEM, "user", "New chat.")).cached_tokens == history_tokens(*SYSTEM)


def test_attention_alone_goes_on_from_the_middle_of_a_message(engine_for):
    engine, asked = engine_for("tiny-llama"), ("user", document(15) + "\n2?")
    prefill(engine, ("user", document(15) + "\n1?"))
    result = prefill(engine, asked)
    assert result.cached_tokens == history_tokens(*asked) - 4
    assert worst_row_error(result.logits, prefill(engine_for("tiny-llama"), asked).logits) < 2e-2


def test_a_template_that_drops_reasoning_goes_on_from_the_question_however_long_the_tool_loop(engine_for):
    engine, qwen = engine_for(cache_slots="4"), renderer(real_template("qwen3"))
    messages = conversation(*FIRST)
    question_end = qwen.prompt(parse_chat(messages)).boundaries()[-1]
    for _ in range(8):
        prefill(engine, qwen.prompt(parse_chat(messages)))
        messages += conversation("assistant", "<think>\nhm\n</think>\n\nLooking.", "tool", "Nothing.")
    later = qwen.prompt(parse_chat(messages + conversation("assistant", "No.", "user", "Well?")))
    assert b"hm" not in later.rendering.text
    assert prefill(engine, later).cached_tokens == question_end


@pytest.mark.parametrize(
    ("flags", "most_entries", "most_bytes"),
    [({"cache_slots": "3"}, 3, np.inf), ({"cache_slots": "1"}, 1, np.inf), ({"cache_mib": "8"}, 32, 8 << 20)],
)
@pytest.mark.setting("cache_slots", "cache_mib")
def test_the_cache_is_bounded_and_keeps_the_newest(engine_for, flags, most_entries, most_bytes):
    engine = engine_for(**flags)
    for number in range(8):
        turns = ("user", document(10, f"chat{number}_"))
        prefill(engine, turns)
        assert len(engine.cache) <= most_entries and engine.cache.bytes_held <= most_bytes
    assert engine.cache.restorable(prompt_of(*turns).tokens) == history_tokens(*turns)
    assert engine.cache.restorable(prompt_of("user", document(10, "chat0_")).tokens) == 0


def test_work_finished_before_a_disconnect_is_kept(engine_for):
    engine, turns = engine_for(chunk=100), ("user", document(30))
    with pytest.raises(CancelledError):
        prefill(engine, turns, CancelledAfter(3))
    retried = prefill(engine, turns)
    assert retried.cached_tokens == 300
    assert_array_equal(retried.logits, prefill(engine_for(chunk=100), turns).logits)


def saved_to(folder, engine_for, *requests, **options):
    disk = Disk(folder, 10**9, 3600)
    engine = engine_for(disk=disk, **options)
    results = [prefill(engine, turns) for turns in requests]
    disk.close(60)
    return results


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-llama"])
def test_a_restore_from_disk_is_exact(engine_for, device, tmp_path, preset):
    _, wanted = saved_to(tmp_path, engine_for, FIRST, SECOND, device=device, preset=preset)
    (restored,) = saved_to(tmp_path, engine_for, SECOND, device=device, preset=preset)
    assert restored.cached_tokens == history_tokens(*SECOND)
    assert_array_equal(restored.logits, wanted.logits)


def test_turns_share_their_pages_on_disk(engine_for, tmp_path):
    turns = ("user", document(60))
    saved_to(tmp_path, engine_for, turns)
    before = len(list(tmp_path.glob("block-*")))
    saved_to(tmp_path, engine_for, (*turns, "assistant", "1", "user", "2"))
    assert before > 5 and len(list(tmp_path.glob("block-*"))) == before + 2  # the last page, and the recurrent state


def test_a_damaged_snapshot_gives_way_to_a_shorter_one_and_is_saved_again(engine_for, tmp_path, caplog):
    saved_to(tmp_path, engine_for, FIRST)
    older = set(tmp_path.iterdir())
    (wanted,) = saved_to(tmp_path, engine_for, (*SECOND[:-1], "Short."))
    block = next(path for path in tmp_path.glob("block-*") if path not in older)
    block.write_bytes(block.read_bytes()[:-1] + b"?")
    for cached in (history_tokens(*FIRST), history_tokens(*SECOND[:-1], "Short.")):
        (result,) = saved_to(tmp_path, engine_for, (*SECOND[:-1], "Short."))
        assert result.cached_tokens == cached
        assert_array_equal(result.logits, wanted.logits)
    assert f"ignoring {block}: it is damaged" in caplog.text


def test_another_models_snapshots_are_ignored(engine_for, tmp_path, caplog):
    caplog.set_level("INFO")
    saved_to(tmp_path, engine_for, FIRST)
    assert saved_to(tmp_path, engine_for, FIRST, type_name="q8_0")[0].cached_tokens == 0
    assert "snapshot file(s) of another model" in caplog.text
    assert saved_to(tmp_path, engine_for, FIRST)[0].cached_tokens == history_tokens(*FIRST)


def test_snapshots_with_another_kv_type_are_ignored(engine_for, tmp_path):
    cached = [saved_to(tmp_path, engine_for, FIRST, key_type=name)[0].cached_tokens for name in ("f16", "bf16", "bf16")]
    assert cached == [0, 0, history_tokens(*FIRST)]


@pytest.mark.setting("fp8_prefill", "fp8_weights", "fp8_head", "fp8_linear_attention", "fp8_scales")
def test_each_fp8_switch_has_its_own_logits_and_snapshots(engine_for, tmp_path):
    changes = [{"fp8_prefill": "on"}, {"fp8_head": "off"}, {"fp8_linear_attention": "off"}, {"fp8_scales": "pow2"}, {}]
    launches = [{}, *({"fp8_weights": "1"} | change for change in changes)]
    results = [saved_to(tmp_path, engine_for, FIRST, **flags)[0] for flags in launches]
    assert not any(result.cached_tokens for result in results)
    assert len({result.logits.tobytes() for result in results}) == len(launches)
    assert saved_to(tmp_path, engine_for, FIRST, fp8_weights="1")[0].cached_tokens == history_tokens(*FIRST)


@pytest.mark.setting("disk_least_tokens")
def test_short_snapshots_are_not_saved(engine_for, tmp_path):
    saved_to(tmp_path, engine_for, FIRST, disk_least_tokens=str(history_tokens(*FIRST) + 1))
    assert not list(tmp_path.iterdir())
