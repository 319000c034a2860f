"""Conversations through the real command, with a small hybrid model."""

import json
import signal
import time
from itertools import pairwise

import openai
import pytest

from support.prompts import conversation, prompt_of
from support.servers import running_server
from support.talks import document

FIRST = conversation("system", document(8, "rule"), "user", f"{document(120)}\n\nWhich line tells of item70?")
REPLY_OPENING = "<|im_start|>assistant\n"


@pytest.fixture
def flags(synthetic):
    model = synthetic("tiny-qwen35", "q8_0")
    return [
        model,
        "--pflash",
        "on",
        "--prefill-drafter",
        model,
        "--pflash-profile",
        "release",
        "--prefill-threshold",
        1000,
    ]


def follow(server, messages, question):
    """Asks, and adds the turn to `messages`."""
    messages += conversation("user", question) if question else []
    reply = server.ask(messages)
    messages += conversation("assistant", reply.choices[0].message.content)
    return reply


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.setting("view_trace")
def test_ten_turns_only_append_and_the_trace_says_what_was_served(request, flags, tmp_path, device_name):
    if device_name != "cpu":
        request.getfixturevalue("gpu")
    environment = {"PFLASH_VIEW_TRACE_PATH": str(tmp_path / "trace.jsonl"), "LUCE_TARGET_DEVICE": device_name}
    environment["PFLASH_RECALL_FLOOR"] = "0"  # random weights single nothing out
    with running_server(*flags, environment=environment) as server:
        messages = list(FIRST)
        replies = [follow(server, messages, f"And item{10 * turn}?" if turn else None) for turn in range(10)]
        server.ask("Hello")
    *records, short = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())

    opening = len(prompt_of("user", "")) - prompt_of("user", "").boundaries()[-1]
    for (before, now), reply in zip(pairwise(records), replies[1:], strict=True):
        assert now["served_text"].startswith(before["served_text"].removesuffix(REPLY_OPENING))
        assert reply.usage.timings["prefilled_tokens"] == now["served_tokens"] - before["served_tokens"] + opening
        reused = now["pflash"]["unified"]["reused_tokens"]
        assert reply.usage.timings["cached_prefix_tokens"] == reused
        assert reply.usage.prompt_tokens_details.cached_tokens == min(reused, reply.usage.prompt_tokens - 1)
        assert (now["request_id"], now["schema_version"], now["kind"]) == (reply.id, 3, "compressed")
    pieces = records[-1]["pflash"]["unified"]["pieces"]
    assert [0, *(piece[1] for piece in pieces)] == [*(piece[0] for piece in pieces), records[-1]["served_tokens"]]
    assert {tuple(piece[2:4]) for piece in pieces} == {("whole", None), ("kept", 1), ("note", None), ("recall", 1)}
    assert {piece[4] for piece in pieces} == set(range(1, 11))
    assert (short["kind"], short["served_text"]) == ("raw", prompt_of("user", "Hello").rendering.text.decode())


@pytest.mark.setting("max_raw_tokens")
def test_a_request_can_turn_compression_off_and_the_limits_are_listed(flags):
    with running_server(*flags, "--max-ctx", 4000, "--max-raw-tokens", 9000) as server:
        assert [(model.id, model.context_length, model.max_raw_tokens) for model in server.client.models.list()] == [
            ("luce", 4000, 9000),
            ("luce:full", 4000, 4000),
        ]
        paged = server.ask(FIRST).usage
        assert paged.timings["effective_prompt_tokens"] < 0.6 * paged.prompt_tokens
        for field in ({"pflash": False}, {"model": "luce:full"}):
            assert server.ask(FIRST, extra_body=field).usage.timings["effective_prompt_tokens"] == paged.prompt_tokens
        assert server.ask(document(300)).usage.prompt_tokens > 4000
        with pytest.raises(openai.BadRequestError, match="--max-raw-tokens"):
            server.ask(document(500))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.setting("disk_folder")
def test_a_conversation_survives_a_restart(flags, tmp_path, stop):
    flags, messages = [*flags, "--kv-cache-dir", tmp_path], list(FIRST)
    with running_server(*flags, fresh=True) as server:
        first = follow(server, messages, None)
        if stop == signal.SIGKILL:
            while not list(tmp_path.glob("snapshot-*.pflash")):
                time.sleep(0.01)
            saved = len(list(tmp_path.glob("block-*")))
            server.ask(document(300, "other"), extra_body={"pflash": False})
            while len(list(tmp_path.glob("block-*"))) == saved:  # until it is in the middle of the next snapshot
                pass
        server.process.send_signal(stop)
        server.process.wait()

    with running_server(*flags) as server:
        again = server.ask(FIRST)
        assert again.choices[0].message.content == first.choices[0].message.content
        assert again.usage.timings["pflash"]["unified"]["decision"] == "repeat"
        assert again.usage.timings["prefilled_tokens"] < 10
        assert follow(server, messages, "And item30?").usage.timings["pflash"]["unified"]["turn"] == 2
        assert "ignoring" not in server.log.read_text()
