"""What the proxy makes of an upstream's stream: its framing, its endings and its tool calls."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from luce_server.exchange import Call
from luce_server.upstream.calls import CallOrder
from pflash.replies.parser import Piece
from support.prompts import conversation
from support.upstreams import call, events, stream_of

HELLO = conversation("user", "Hello")
FIRST, LAST = {"choices": [{"delta": {"content": "Ja, é"}}]}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}
HALF = call(0, "a", name="bash", arguments='{"command": "rm -r build')


def in_parts(*parts, then=None):
    async def reply(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            await asyncio.sleep(0)
        if then:
            await then(request)
        return response

    return reply


def said_through_each_protocol(proxy):
    """The text and the calls, whole and streamed."""

    def of_chat(message):
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
        return message.content or "", calls

    def of_messages(reply):
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, [(block.name, block.input) for block in reply.content if block.type == "tool_use"]

    def of_responses(reply):
        calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        return reply.output_text, calls

    chat = {"model": "big", "messages": HELLO, "max_tokens": 9}
    yield of_chat(proxy.client.chat.completions.create(**chat).choices[0].message)
    yield of_messages(proxy.anthropic.messages.create(**chat))
    yield of_responses(proxy.client.responses.create(model="big", input="Hello"))
    with proxy.client.chat.completions.stream(**chat) as stream:
        yield of_chat(stream.get_final_completion().choices[0].message)
    with proxy.anthropic.messages.stream(**chat) as stream:
        yield of_messages(stream.get_final_message())
    with proxy.client.responses.stream(model="big", input="Hello") as stream:
        yield of_responses(stream.get_final_response())


FRAMINGS = {
    "a byte order mark": "\ufeff" + events(FIRST, LAST),
    "data on several lines": "".join(f"data: {line}\n" for line in json.dumps(FIRST, indent=1).splitlines())
    + f"\n{events(LAST)}",
    "CRLF": events(FIRST, LAST).replace("\n", "\r\n"),
    "CR": events(FIRST, LAST).replace("\n", "\r"),
    "no space, and no last line end": events(FIRST, LAST).replace("data: ", "data:").rstrip(),
    "comments, ids and pings": f": hi\n\nretry: 5\n\nevent: ping\ndata: alive\n\nid: 1\n{events(FIRST, LAST)}data:\n\n",
    "something after the end": events(FIRST, LAST) + "data: [DONE]\n\ndata: junk\n\n",
    "characters that are not escaped": events(FIRST, LAST).replace("\\u00e9", "é"),
}


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("name", FRAMINGS)
def test_every_framing_that_the_standard_allows(pair, name, size):
    (proxy, upstream), data = pair(), FRAMINGS[name].encode()
    upstream.reply = in_parts(*(data[start : start + size] for start in range(0, len(data), size)))
    assert proxy.ask("Hello").choices[0].message.content == "Ja, é"


def test_an_upstream_that_does_not_stream(pair):
    proxy, upstream = pair()
    message = {"content": "So.", **call(None, "a", name="f", arguments='{"x": 1}')}
    upstream.reply = lambda _: web.json_response({"choices": [{"message": message, "finish_reason": "tool_calls"}]})
    assert list(said_through_each_protocol(proxy)) == [("So.", [("f", {"x": 1})])] * 6


@pytest.mark.timeout(60)
def test_nothing_is_awaited_after_done(pair):
    proxy, upstream = pair()
    upstream.reply = in_parts(events(FIRST, LAST).encode(), b"data: [DONE]\n\n", then=lambda _: asyncio.Event().wait())
    assert proxy.ask("Hello").choices[0].message.content == "Ja, é"


@pytest.mark.parametrize(("sent", "status"), [((FIRST,), 502), ((FIRST, LAST), 200)])
def test_a_connection_that_breaks_costs_only_an_unfinished_reply(pair, sent, status):
    async def hang_up(request):
        await asyncio.sleep(0.05)
        request.transport.close()

    proxy, upstream = pair()
    upstream.reply = in_parts(events(*sent).encode(), then=hang_up)
    assert proxy.send("/v1/chat/completions", {"messages": HELLO})[0] == status


FAILURES = {
    "abort": stream_of(HALF, reason="abort"),
    "error": stream_of(HALF, reason="error"),
    "insufficient_system_resource": stream_of(HALF, reason="insufficient_system_resource"),
    "cut short": stream_of(HALF, reason=None, end="data: [DONE]\n\n"),
    "not a stream of completions": stream_of(HALF, reason=None, end='data: {"choices": [{"del'),
    "out of memory": stream_of(HALF, reason=None, end='event: error\ndata: {"message": "out of memory"}\n\n'),
    "engine died": stream_of(HALF, reason=None, end=events({"object": "error", "message": "engine died"})),
    "without a name": stream_of(call(0, "a", arguments="{}"), reason="tool_calls"),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_reply_that_did_not_finish_is_an_error_and_closes_no_call(pair, cause):
    proxy, upstream = pair()
    upstream.reply = FAILURES[cause]
    for path, body in {
        "/v1/chat/completions": {"messages": HELLO},
        "/v1/messages": {"messages": HELLO, "max_tokens": 9},
        "/v1/responses": {"input": "Hello"},
    }.items():
        status, reply = proxy.send(path, body)
        assert status == 502 and cause in reply["error"]["message"]
        with proxy.open(path, body | {"stream": True}) as response:
            text = response.read().decode()
        assert cause in text
        assert not any(end in text for end in ("content_block_stop", "output_item.done", '"finish_reason": "'))
    for create in (proxy.client.chat.completions.create, proxy.anthropic.messages.create):
        with pytest.raises((openai.APIError, anthropic.APIError)):
            list(create(model="big", messages=HELLO, max_tokens=9, stream=True))


def test_a_content_filter_is_named_in_each_protocol_and_its_half_call_is_no_call(pair):
    proxy, upstream = pair()
    upstream.reply = stream_of({"content": "So"}, HALF, reason="content_filter")
    (choice,) = proxy.ask("Hello").choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("content_filter", "So", None)
    assert list(proxy.ask("Hello", stream=True))[-2].choices[0].finish_reason == "content_filter"
    message = proxy.anthropic.messages.create(model="big", messages=HELLO, max_tokens=9)
    assert (message.stop_reason, [block.type for block in message.content]) == ("refusal", ["text"])
    response = proxy.client.responses.create(model="big", input="Hello")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "content_filter")
    assert proxy.send("/v1/completions", {"prompt": "Hi"})[1]["choices"][0]["finish_reason"] == "content_filter"


@pytest.mark.parametrize("reason", ["length", "tool_calls", "stop", "repetition"])
def test_a_call_that_breaks_off_is_never_reported_as_a_call_to_make(pair, reason):
    proxy, upstream = pair()
    upstream.reply = stream_of(HALF, {"content": "\n"}, call(1, "b", name="f", arguments="{}"), reason=reason)
    assert proxy.ask("Hello").choices[0].finish_reason == "length"
    message = proxy.anthropic.messages.create(model="big", messages=HELLO, max_tokens=9)
    assert (message.stop_reason, message.content) == ("max_tokens", [])
    with proxy.client.responses.stream(model="big", input="Hello") as stream:
        assert [event.item.status for event in stream if event.type == "response.output_item.done"] == ["incomplete"]


F, G = '{"x": 1}', '{"y": 2}'
DELTAS = {
    "text inside a call": [
        call(0, "a", name="f"),
        {"content": "So"},
        call(0, arguments=F),
        call(1, "b", name="g", arguments=G[:3]),
        {"content": "."},
        call(1, arguments=G[3:]),
    ],
    "interleaved": [
        call(0, "a", name="f", arguments=F[:3]),
        call(1, "b", name="g", arguments=G[:3]),
        call(0, arguments=F[3:]),
        call(1, arguments=G[3:]),
    ],
    "one index": [call(0, "a", name="f", arguments=F), call(0, "b", name="g", arguments=G)],
    "one id": [call(0, "a", name="f", arguments=F), call(1, "a", name="g", arguments=G)],
    "no index": [
        call(None, "a", name="f"),
        call(None, "b", name="g"),
        call(None, "a", arguments=F),
        call(None, "b", arguments=G),
    ],
    "neither": [call(name="f", arguments=F[:3]), call(arguments=F[3:]), call(name="g", arguments=G)],
    "all repeated": [
        call(0, "a", name="f", arguments=F[:3]),
        call(0, "a", name="f", arguments=F[3:]),
        call(1, "b", name="g", arguments=G),
    ],
    "a new id each time": [
        call(0, "a", name="f", arguments=F[:3]),
        call(0, "b", arguments=F[3:]),
        call(1, "c", name="g", arguments=G),
    ],
    "the name last": [call(0, "a", arguments=F), call(0, name="f"), call(1, "b", name="g", arguments=G)],
    "objects": [call(0, "a", name="f", arguments={"x": 1}), call(1, "b", name="g", arguments={"y": 2})],
}


@pytest.mark.parametrize("name", DELTAS)
def test_calls_are_put_together_however_their_deltas_come(pair, name):
    proxy, upstream = pair()
    upstream.reply = stream_of(*DELTAS[name], reason="tool_calls")
    text = "".join(delta.get("content", "") for delta in DELTAS[name])
    assert list(said_through_each_protocol(proxy)) == [(text, [("f", {"x": 1}), ("g", {"y": 2})])] * 6
    assert len({each.id for each in proxy.ask("Hello").choices[0].message.tool_calls}) == 2
    assert len(proxy.ask("Hello", parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_calls_that_come_in_order_stream_as_they_come():
    order = CallOrder(streams=True, parallel=True)
    deltas = [call(0, "a", name="f", arguments=F[:3]), call(0, arguments=F[3:]), call(1, "b", name="g", arguments=G)]
    sent = [[piece.text for piece in order.add_call(delta["tool_calls"][0])] for delta in deltas]
    assert sent == [["f", F[:3]], [F[3:]], ["g", G]]


@given(st.lists(st.dictionaries(st.text(max_size=2), st.text('{}a" '), max_size=2), min_size=1, max_size=4), st.data())
def test_any_interleaving_gives_each_call_whole_and_all_the_text(wanted, data):
    order, pieces, text = CallOrder(data.draw(st.booleans()), True), [], ""
    left = {index: json.dumps(arguments) for index, arguments in enumerate(wanted)}
    named = set()
    while left:
        if data.draw(st.booleans()):
            text += (word := f"{len(text)} ")
            pieces += order.add_text(Piece("text", word))
        index, size = data.draw(st.sampled_from(sorted(left))), data.draw(st.integers(1, 12))
        function = {"arguments": left[index][:size]} | ({} if index in named else {"name": f"f{index}"})
        pieces += order.add_call({"index": index, "function": function})
        named.add(index)
        if rest := left.pop(index)[size:]:
            left[index] = rest
    pieces += order.finish(False, False)
    assert "".join(piece.text for piece in pieces if piece.kind == "text") == text
    found, kind = {}, None
    for piece in pieces:
        assert piece.kind != "arguments" or kind in ("call", "arguments")
        kind = piece.kind
        if isinstance(piece, Call):
            found[name := piece.text] = ""
        elif kind == "arguments":
            found[name] += piece.text
    assert found == {f"f{index}": json.dumps(arguments) for index, arguments in enumerate(wanted)}
