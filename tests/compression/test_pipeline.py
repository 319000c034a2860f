"""The whole pipeline, with random weights: what must hold whatever the scores are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pflash.compression.pipeline import Pipeline
from pflash.compression.views.room import Room
from pflash.errors import CompressionError, ContextOverflowError
from pflash.models.gguf_file import StoredTensor
from pflash.prompt.chat import parse_chat
from pflash.runtime.cancellation import Cancellation
from support.gguf_editing import rewrite
from support.prompts import built_in, by_default, conversation, renderer
from support.scoring import scorer_for
from support.texts import SAMPLES, is_subsequence, numbered_lines

ROOMY = Room(10**6, None)
QUESTION = "Which line tells of item 838, and what comes after it?"
DOCUMENT_CHAT = conversation("user", f"{numbered_lines(150)}\n\n{QUESTION}")


@pytest.fixture(scope="module", params=["same tokenizer", "another tokenizer"])
def pipeline(request, synthetic, seeded, cpu):
    path = synthetic("tiny-qwen35", "q8_0") if request.param == "same tokenizer" else seeded("llama").gguf
    return Pipeline(renderer(), scorer_for(path, cpu))


def prepare(pipeline, messages, chosen, room=ROOMY, tools=None):
    pipeline.forget()
    return pipeline.prepare(parse_chat(messages, tools), chosen, room, Cancellation())


def keeping(ratio, profile=by_default, **environment):
    whole_prompt = {
        "PFLASH_SELECT_MODE": "budget_only",
        "PFLASH_UNIFIED_VIEW": "0",
        "PFLASH_CHAT_VIEW": "0",
        "PFLASH_ADMISSION": "length",
    }
    return profile({"threshold": "0", "keep_ratio": str(ratio)}, **whole_prompt | environment)


@settings(max_examples=15)
@given(
    material=st.sampled_from(
        [numbered_lines(60), SAMPLES["cjk"] * 3, SAMPLES["emoji"] * 20, SAMPLES["marks"] * 15, "x" * 2500]
    ),
    ratio=st.floats(0.01, 0.5),
    size=st.integers(5, 90),
    profile=st.sampled_from([by_default, built_in]),
    question_first=st.booleans(),
)
def test_what_must_survive_does_and_the_rest_is_verbatim(pipeline, material, ratio, size, profile, question_first):
    system, tools = numbered_lines(25, "rule"), [{"name": "read", "description": numbered_lines(5, "option")}]
    asked = "\n\n".join([QUESTION, material] if question_first else [material, QUESTION])
    messages = conversation("system", system, "user", "Hello.", "assistant", material, "user", asked, "tool", material)
    chosen = keeping(ratio, profile, PFLASH_SELECT_CHUNK_SIZE=str(size), PFLASH_SELECT_PARAGRAPH_JOIN="0")
    prepared = prepare(pipeline, messages, chosen, tools=tools)

    served = prepared.served.chat
    assert len(prepared.served.prompt) < prepared.raw_tokens
    assert [message.role for message in served.messages] == [message["role"] for message in messages]
    assert (served.messages[0].text, served.messages[1].text, served.tools) == (system, "Hello.", tools)
    assert QUESTION in served.messages[3].text
    assert all(is_subsequence(new.text, old["content"]) for new, old in zip(served.messages, messages, strict=True))


@pytest.mark.parametrize("ratio", [0.1, 0.3, 0.6])
@pytest.mark.setting("keep_ratio")
def test_the_ratio_is_met_in_target_tokens(pipeline, ratio):
    prepared = prepare(pipeline, DOCUMENT_CHAT, keeping(ratio, PFLASH_SELECT_CHUNK_SIZE="32"))
    pinned = 64  # the question and the template
    assert ratio * prepared.raw_tokens - 32 <= len(prepared.served.prompt) <= ratio * prepared.raw_tokens + pinned


@pytest.mark.setting("threshold")
def test_the_threshold_counts_droppable_tokens(pipeline):
    messages = conversation("system", numbered_lines(200), "user", "1" * 1000 + "\n\n?")
    below, at = (prepare(pipeline, messages, by_default({"threshold": count})) for count in ("1004", "1003"))
    assert len(below.served.prompt) == below.raw_tokens
    assert at.report["compressed_tokens"] == len(at.served.prompt) < at.raw_tokens


@pytest.mark.setting("skeleton_tokens")
def test_short_turns_are_kept_whole_up_to_the_skeleton_length(pipeline):
    messages = conversation("user", "a", "assistant", "1" * 900, *DOCUMENT_CHAT[0].values())
    cut, whole = (
        prepare(pipeline, messages, keeping(0.02, PFLASH_SELECT_CHUNK_SIZE="16", PFLASH_CHAT_SKELETON_TOKENS=length))
        .served.chat.messages[1]
        .text
        for length in ("899", "900")
    )
    assert len(cut) < len(whole) == 900


@pytest.mark.parametrize("reply_tokens", [None, 300])
def test_a_prompt_that_does_not_fit_is_compressed_until_it_does(pipeline, reply_tokens):
    chosen = by_default({"threshold": "99999", "keep_ratio": "0.9"})
    prepared = prepare(pipeline, DOCUMENT_CHAT, chosen, Room(1200, reply_tokens))
    assert 500 < len(prepared.served.prompt) <= 1200 - (reply_tokens or 150)
    assert prepared.report["lowered_to_fit"]


@pytest.mark.parametrize(
    ("messages", "flags", "message"),
    [
        (conversation("system", numbered_lines(150), "user", "Hi"), {}, "cannot drop"),
        (DOCUMENT_CHAT, {"max_raw_tokens": "2000"}, "--max-raw-tokens"),
    ],
)
def test_what_compression_cannot_make_fit(pipeline, messages, flags, message):
    with pytest.raises(ContextOverflowError, match=f"maximum context length is 1200 tokens.*{message}"):
        prepare(pipeline, messages, by_default(flags), Room(1200, None))


def test_a_scoring_failure_serves_the_raw_prompt_unless_it_must_not(synthetic, cpu, tmp_path):
    nan = {"blk.0.attn_norm.weight": StoredTensor.from_floats(np.full(256, np.nan))}
    broken = Pipeline(renderer(), scorer_for(rewrite(synthetic("tiny-llama"), tmp_path / "nan.gguf", tensors=nan), cpu))
    prepared = prepare(broken, DOCUMENT_CHAT, keeping(0.2))
    assert (prepared.report["pflash_fallback"]["reason"], len(prepared.served.prompt)) == (
        "nonfinite_scores",
        prepared.raw_tokens,
    )
    with pytest.raises(CompressionError, match="nonfinite_scores"):
        prepare(broken, DOCUMENT_CHAT, keeping(0.2, PFLASH_FAIL_CLOSED="1"))
    with pytest.raises(CompressionError, match="nonfinite_scores"):
        prepare(broken, DOCUMENT_CHAT, keeping(0.2), Room(1200, None))


def test_a_prompt_far_over_the_raw_limit_is_refused_by_its_beginning(pipeline):
    with pytest.raises(ContextOverflowError, match=r"an estimate.*--max-raw-tokens"):
        prepare(pipeline, conversation("user", "1 " * 10**6), by_default({"max_raw_tokens": "2000"}), Room(1200, None))
