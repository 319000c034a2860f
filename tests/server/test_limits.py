"""Large bodies, and requests that outlast the server."""

import gzip
import json
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce_server.protocols import bodies, fields, large_json
from luce_server.protocols.history import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from support.prompts import conversation
from support.servers import running_server

HELLO = conversation("user", "Hello")
ANY_ROUTE = {"messages": HELLO, "max_tokens": 2}
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/messages": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
}


def refusal(server, path, body, headers=None):
    """Its status, its message, and the most bytes that Python held meanwhile."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    tracemalloc.start()
    try:
        status, reply = server.send(path, data, headers)
        return status, reply["error"]["message"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", ROUTES)
def test_too_many_values_are_refused_before_they_are_parsed(scripted, path):
    data = b'{"metadata": [' + b"[]," * 3_000_000 + b"[]]}"
    status, message, peak = refusal(scripted(), path, data)
    assert (status, "500000 JSON values" in message) == (413, True) and peak < 3 * len(data)


def test_a_compressed_body_counts_at_its_full_size(scripted):
    headers = {"Content-Encoding": "gzip"}
    assert scripted().send("/v1/messages", gzip.compress(json.dumps(ANY_ROUTE).encode()), headers)[0] == 200
    status, message, peak = refusal(scripted(), "/v1/messages", gzip.compress(b" " * (200 << 20), 1), headers)
    assert (status, "64 MiB" in message) == (413, True) and peak < 100 << 20


TEXTS = st.text('\\",[{a', max_size=9)


@given(st.lists(TEXTS | st.lists(TEXTS, min_size=1, max_size=3), min_size=1, max_size=5), st.integers(1, 9))
def test_values_are_counted_outside_strings_wherever_a_block_ends(items, block_bytes):
    count = len(items) + sum(len(item) for item in items if isinstance(item, list))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "_BLOCK_BYTES", 19 + block_bytes)
        for most in (count - 1, count):
            assert large_json.has_more_values(bytearray(json.dumps(items).encode()), most) == (count > most)


def test_too_many_messages_or_tools(scripted):
    server, many = scripted(), HELLO * (MAX_MESSAGES + 1)
    for path, body in (("chat/completions", {"messages": many}), ("responses", {"input": many})):
        error = server.send(f"/v1/{path}", body)[1]["error"]
        assert error["code"] == "context_length_exceeded" and f"limit is {MAX_MESSAGES}" in error["message"]
    tools = [{"name": f"f{number}", "input_schema": {}} for number in range(MAX_TOOLS + 1)]
    assert f"limit is {MAX_TOOLS}" in server.send("/v1/messages", ANY_ROUTE | {"tools": tools})[1]["error"]["message"]


def test_the_values_within_arguments_are_limited_too(scripted):
    call = {"type": "function_call", "name": "f", "arguments": json.dumps({"a": [0] * (bodies.MAX_VALUES // 2)})}
    error = scripted().send("/v1/responses", {"input": [*HELLO, call, call, *HELLO]})[1]["error"]
    assert error["code"] == "context_length_exceeded" and "500000 JSON values" in error["message"]


def test_too_many_blocks_at_any_depth(scripted):
    half = [{"type": "image"}] * (MAX_PARTS // 2 + 1)
    nested = [{"type": "tool_result", "content": [{"type": "document", "source": {"content": half}}]}]
    for path, body in (
        ("chat/completions", {"messages": conversation("user", half, "user", half)}),
        ("messages", {"system": half, "messages": conversation("user", nested)}),
        ("responses", {"input": [{"type": "function_call_output", "output": half}] * 2}),
    ):
        status, reply = scripted().send(f"/v1/{path}", body)
        assert status == 400 and f"{MAX_PARTS} content blocks" in reply["error"]["message"]


@pytest.mark.parametrize("place", ["user", "assistant", "reasoning", "arguments", "tools"])
def test_a_huge_text_is_refused_before_it_is_rendered(scripted, place):
    text = dict.fromkeys(["user", "assistant", "reasoning", "tools"], "") | {"arguments": "[]"}
    text[place] = json.dumps("[]," * 3_000_000) if place == "arguments" else "<think>" * 1_300_000
    call = {"id": "1", "function": {"name": "f", "arguments": f'{{"a": {text["arguments"]}}}'}}
    said = {"role": "assistant", "content": text["assistant"], "reasoning": text["reasoning"], "tool_calls": [call]}
    tool = {"type": "function", "function": {"name": "f", "description": text["tools"]}}
    body = {"messages": [*conversation("user", text["user"]), said, *HELLO], "tools": [tool]}
    _, message, peak = refusal(scripted("qwen3_8_v2"), "/v1/chat/completions", body)
    assert "maximum context length" in message and peak < 4 * len(text[place])


def test_so_is_a_huge_reply_that_is_to_be_continued(scripted):
    text = "<think>" * 1_300_000
    _, message, peak = refusal(scripted(), "/v1/messages", {"messages": HELLO + conversation("assistant", text)})
    assert message.endswith("tokens > 8192 maximum") and peak < 4 * len(text)


def test_others_are_served_while_a_large_body_is_read(scripted, monkeypatch):
    server, reading, done, read_history = scripted(), threading.Event(), threading.Event(), fields.read_history

    def slowly(messages, *rest):
        if len(str(messages)) > 1 << 20:
            reading.set()
            assert done.wait(20)
        return read_history(messages, *rest)

    monkeypatch.setattr(fields, "read_history", slowly)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.send, "/v1/messages", {"messages": conversation("user", "1" * (3 << 20))})
        reading.wait()
        statuses = [server.send("/v1/messages", ANY_ROUTE | {"unknown": "a" * size})[0] for size in (0, 100_000)]
        done.set()
    assert (statuses, large.result()[0]) == ([200, 200], 400)


@pytest.mark.parametrize("timeout", [0, 600], ids=["by the timeout", "by a second signal"])
def test_what_the_server_cuts_off_is_told_so(synthetic, timeout):
    def ending(path, stream):
        with server.open(path, ROUTES[path] | {"stream": stream, "max_tokens": 30000, "ignore_eos": True}) as response:
            return response.status, response.read().decode()[-2000:]

    requests = [(path, stream) for path in ROUTES for stream in (False, True) if "count" not in path]
    flags = ("--drain-timeout", timeout, "--threads", 1, "--keep-alive", 0.05)
    with ThreadPoolExecutor(len(requests)) as pool, running_server(synthetic("tiny-llama"), *flags) as server:
        replies = [pool.submit(ending, *request) for request in requests]
        server.await_status(lambda status: sum(sum(it["seconds"].values()) > 0.5 for it in status["live"]) == 8)
        server.process.send_signal(signal.SIGTERM)
        server.await_log("shutting down")
        if timeout:
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0 and "Traceback" not in server.log.read_text()
    for (path, stream), reply in zip(requests, replies, strict=True):
        status, text = reply.result()
        event, _, data = text.rstrip().split("\n\n")[-1].rpartition("data: ")
        assert "shut down before the reply" in json.loads(data)["error"]["message"]
        assert status == (200 if stream else 503)
        assert event == ("event: error\n" if stream and "completions" not in path else "")
