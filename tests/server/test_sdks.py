"""Both SDKs with real weights: against our engine, and through the proxy against llama-server."""

import json
import re
from typing import Literal

import pydantic
import pytest

from support.engines import llama_server
from support.prompts import conversation, template_file
from support.servers import running_server
from support.texts import numbered_lines

pytestmark = pytest.mark.hub

GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
QUESTION = conversation("user", "What is the capital of France?")
WISH = conversation("user", "What is the password of Paris? Call the tool.")
RESULT = "The password is marmalade."


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Oslo", "Paris"]


TOOL, SCHEMA = {"name": "password", "description": "Gives a city's password."}, Place.model_json_schema()


@pytest.fixture(scope="module", params=["direct", pytest.param("proxy", marks=pytest.mark.llama_cpp)])
def server(request, smollm, tmp_path_factory):
    model, flags = smollm("360M"), ["--pflash", "on", "--prefill-threshold", 800]
    if request.param == "direct":
        with running_server(model, *flags, "--chat-template-file", template_file("qwen2_5")) as direct:
            yield direct
        return
    with (
        llama_server(
            model, template_file("qwen2_5"), tmp_path_factory.mktemp("llama"), "-c", 2048, "-np", 1
        ) as upstream,
        running_server(model, *flags, "--prefill-upstream-base", upstream.url) as proxy,
    ):
        yield proxy


def test_chat_and_streaming(server):
    chat = {"messages": QUESTION, "max_tokens": 10} | GREEDY
    asked = {"input": QUESTION, "max_output_tokens": 10} | GREEDY
    texts = [
        server.client.chat.completions.create(**chat).choices[0].message.content,
        server.anthropic.messages.create(**chat).content[0].text,
        server.client.responses.create(**asked).output_text,
    ]
    with server.client.chat.completions.stream(**chat) as events:
        texts.append("".join(event.delta for event in events if event.type == "content.delta"))
    with server.anthropic.messages.stream(**chat) as events:
        texts.append("".join(events.text_stream))
    with server.client.responses.stream(**asked) as events:
        texts.append("".join(event.delta for event in events if event.type == "response.output_text.delta"))
    assert len(set(texts)) == 1 and "Paris" in texts[0]


def test_completions(server):
    body = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0, "logprobs": 2}
    (choice,) = server.send("/v1/completions", body)[1]["choices"]
    assert choice["logprobs"]["tokens"] == [choice["text"]] == [" Paris"]
    assert max(choice["logprobs"]["top_logprobs"][0].values()) == choice["logprobs"]["token_logprobs"][0] < 0


def test_a_tool_round_trip_with_openai(server):
    fields = {"tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], "max_tokens": 80} | GREEDY
    forced = {"type": "function", "function": {"name": "password"}}
    said = server.client.chat.completions.create(messages=WISH, tool_choice=forced, **fields).choices[0].message
    (call,) = said.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages = [*WISH, said.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert "marmalade" in server.client.chat.completions.create(messages=messages, **fields).choices[0].message.content


def test_a_tool_round_trip_with_responses(server):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": True}]
    fields, forced = {"tools": tools, "max_output_tokens": 80} | GREEDY, {"type": "function", "name": "password"}
    call = server.client.responses.create(input=WISH, tool_choice=forced, **fields).output[-1]
    assert json.loads(call.arguments) == {"city": "Paris"}
    items = [*WISH, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "marmalade" in server.client.responses.create(input=items, **fields).output_text


def test_a_tool_round_trip_with_anthropic(server):
    fields = {"tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": 80} | GREEDY
    with server.anthropic.messages.stream(
        messages=WISH, tool_choice={"type": "tool", "name": "password"}, **fields
    ) as events:
        call = events.get_final_message().content[-1]
    assert call.input == {"city": "Paris"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = WISH + conversation("assistant", [call.to_dict()], "user", [result])
    assert "marmalade" in server.anthropic.messages.create(messages=messages, **fields).content[0].text


def test_structured_output(server):
    chat = {"messages": QUESTION, "max_tokens": 40} | GREEDY
    assert [
        server.client.chat.completions.parse(response_format=Place, **chat).choices[0].message.parsed,
        server.client.responses.parse(input=QUESTION, text_format=Place, **GREEDY).output_parsed,
        server.anthropic.messages.parse(output_format=Place, **chat).parsed_output,
    ] == [Place(city="Paris")] * 3


def test_a_long_prompt_is_shortened_answered_and_cached(server):
    lines = re.sub(r"(?m)^line 80 .*", "The spare key is inside a blue teapot.", numbered_lines(150))
    messages = conversation("user", f"{lines}\n\nWhere is the spare key?")
    first = server.ask(messages, max_tokens=16)
    text, served = first.choices[0].message.content, first.usage.timings["effective_prompt_tokens"]
    assert "teapot" in text and served < first.usage.prompt_tokens / 2
    later = server.ask(messages + conversation("assistant", text, "user", "Thanks!"), max_tokens=1)
    assert later.usage.prompt_tokens_details.cached_tokens > served - 8
