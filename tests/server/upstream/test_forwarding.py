"""The proxy, in front of a stand-in that shows what it was sent and fails on demand."""

from contextlib import ExitStack

import anthropic
import openai
import pytest
from aiohttp import web

from support.prompts import conversation
from support.scripted import CHAT_TOOLS, MESSAGES_TOOLS
from support.servers import running_server
from support.talks import document
from support.upstreams import stand_in, stream_of

KEY = "sk-upstream-secret"
HELLO = conversation("user", "Hello")


@pytest.fixture(scope="module")
def upstream():
    with stand_in({"id": "first", "max_model_len": 9000}) as running:
        yield running


@pytest.fixture(scope="module")
def flags(synthetic):
    return ["--prefill-drafter", synthetic("tiny-llama"), "--prefill-threshold", 1000, "--pflash-profile", "release"]


@pytest.fixture(scope="module")
def proxy(upstream, flags):
    with running_server("--prefill-upstream-base", upstream.url, "--prefill-upstream-key", KEY, *flags) as running:
        yield running


@pytest.mark.setting("upstream", "upstream_key")
def test_shortened_messages_are_forwarded_and_later_turns_only_append(proxy, upstream):
    upstream.reply, messages = stream_of({"content": "Yes."}), conversation("user", document(400) + "\n\nWhich?")
    reply = proxy.ask(messages, tools=CHAT_TOOLS, extra_body={"top_k": 3, "vendor_field": 1})
    first = upstream.body
    assert upstream.headers["Authorization"] == f"Bearer {KEY}"
    assert (first["model"], first["tools"], first["top_k"], first["vendor_field"]) == ("first", CHAT_TOOLS, 3, 1)
    assert len(first["messages"][0]["content"]) < len(messages[0]["content"]) / 2
    assert reply.usage.prompt_tokens > proxy.client.models.list().data[0].context_length == 9000

    proxy.ask(messages + conversation("assistant", "Yes.", "user", "And item77?"), tools=CHAT_TOOLS)
    assert upstream.body["messages"][0] == first["messages"][0] and len(upstream.body["messages"]) == 3


def test_its_reasoning_and_calls_are_translated(proxy, upstream):
    def call(index, **function):
        return {"tool_calls": [{"index": index, "id": f"c{index}", "function": function}]}

    deltas = [call(0, name="weather", arguments='{"days"'), call(0, arguments=": 1}"), call(1, name="weather")]
    upstream.reply = stream_of({"reasoning_content": "Hm."}, *deltas, reason="tool_calls")
    reply = proxy.anthropic.messages.create(model="first", max_tokens=9, messages=HELLO, tools=MESSAGES_TOOLS)
    thinking, *calls = reply.content
    assert (thinking.thinking, reply.stop_reason, upstream.body["model"]) == ("Hm.", "tool_use", "first")
    assert [(call.id, call.input) for call in calls] == [("c0", {"days": 1}), ("c1", {})]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 401, 429, 500])
def test_its_errors_keep_their_status_and_never_show_the_key(proxy, upstream, status, stream):
    error = {"error": {"message": f"bad key {KEY}"}}
    upstream.reply = lambda _: web.json_response(error, status=status, headers={"Retry-After": "7"})
    with pytest.raises(openai.APIStatusError, match="bad key") as raised:
        proxy.ask("Hello", stream=stream)
    assert (raised.value.status_code, raised.value.response.headers["Retry-After"]) == (status, "7")
    shown = [str(raised.value), proxy.log.read_text(), proxy.send("/props"), proxy.send("/status/json")]
    assert KEY not in str(shown)


def test_its_overflow_is_put_in_the_clients_words(proxy, upstream):
    upstream.reply = lambda _: web.json_response({"error": "exceeds the available context size"}, status=400)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        proxy.anthropic.messages.create(model="any", max_tokens=9, messages=HELLO)


@pytest.mark.parametrize("reply", [stream_of({"content": "Ha"}, reason=None), lambda _: web.Response(text="<html>")])
def test_a_broken_reply_is_a_bad_gateway(proxy, upstream, reply):
    upstream.reply = reply
    assert proxy.send("/v1/chat/completions", {"messages": HELLO})[0] == 502


@pytest.mark.setting("upstream_model")
def test_a_named_model_and_an_upstream_that_goes_away(flags):
    with ExitStack() as stack:
        upstream = stack.enter_context(stand_in({"id": "first"}, {"id": "second"}))
        with running_server(
            "--prefill-upstream-base", upstream.url, "--prefill-upstream-model", "big", *flags
        ) as proxy:
            upstream.reply = stream_of({"content": "Yes."})
            assert proxy.ask("Hello").choices[0].message.content == "Yes." and upstream.body["model"] == "big"
            stack.close()
            assert proxy.send("/v1/chat/completions", {"messages": HELLO})[0] == 502
