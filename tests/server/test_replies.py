"""Quoted markup, strict tools and grammars, through the protocols."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from support.prompts import conversation
from support.scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, WEATHER, xml_call

HELLO, STRICT = conversation("user", "Hi"), {"strict": True}
SPELLED = "</th<|im_start|>ink>"  # a token without text keeps the halves apart
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)} | {"9000": WEATHER}}


def test_quoted_markup_is_text(scripted):
    shown = f"```\n{xml_call('weather', city='Oslo', days=2)}\n```\nI have not run it."
    reply = scripted("qwen3_8").says(f"A {SPELLED} B</think>\n\n{shown}").ask("Hi", tools=CHAT_TOOLS, max_tokens=400)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls) == ("A </think> B", shown, None)


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_a_strict_tool_is_held_to_its_schema_though_no_call_is_forced(scripted, protocol):
    server, fields = scripted().says("So.\n" + xml_call("weather", city="Oslo", days="x")), {"model": "any"}
    if protocol == "chat":
        tools = [{"type": "function", "function": CHAT_TOOLS[0]["function"] | STRICT}]
        arguments = json.loads(
            server.ask("Hi", tools=tools, max_tokens=200).choices[0].message.tool_calls[0].function.arguments
        )
    elif protocol == "responses":
        reply = server.client.responses.create(
            input="Hi", tools=[RESPONSES_TOOLS[0] | STRICT], max_output_tokens=200, **fields
        )
        arguments = json.loads(reply.output[1].arguments)
    else:
        reply = server.anthropic.messages.create(
            messages=HELLO, tools=[MESSAGES_TOOLS[0] | STRICT], max_tokens=200, **fields
        )
        arguments = reply.content[1].input
    jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        *[({name: 'root ::= "n" [0-9]{3}'}, r"n\d{3}") for name in ("grammar", "ebnf", "guided_grammar")],
        *[({name: r"n\d{3}"}, r"n\d{3}") for name in ("regex", "guided_regex")],
        *[({name: {"enum": [[7]]}}, r"\s*\[7]") for name in ("json_schema", "guided_json", "format")],
        ({"json_schema": '{"enum": [[7]]}'}, r"\s*\[7]"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"], "json": None}}, "yes|no"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\s*{.*"),
        ({"grammar": ""}, "Free"),
    ],
)
def test_other_engines_fields_shape_the_text(scripted, fields, wanted):
    server, limits = scripted().says("Free"), {"model": "any", "extra_body": fields}
    texts = [
        server.ask("Hi", max_tokens=20, extra_body=fields).choices[0].message.content,
        server.client.completions.create(prompt="Hi", max_tokens=20, **limits).choices[0].text,
        server.client.responses.create(input="Hi", max_output_tokens=20, **limits).output_text,
        server.anthropic.messages.create(messages=HELLO, max_tokens=20, **limits).content[0].text,
    ]
    assert all(re.fullmatch(wanted, text) for text in texts), texts


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"grammar": 5}, "grammar must be a string"),
        ({"grammar": "root ::= x"}, "no rule 'x'"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "grammar cannot be combined with regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "combined with an output format"),
        ({"regex": "a", "tools": CHAT_TOOLS}, "combined with tools"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": CHAIN}}}, "references are too long"),
    ],
)
def test_a_grammar_that_cannot_be_honoured_is_refused(scripted, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        scripted().ask("Hi", stream=True, extra_body=fields)


def test_grammars_that_are_compiling_hold_up_no_other_request(scripted, monkeypatch):
    server, may_finish = scripted().says("Free"), threading.Event()
    monkeypatch.setattr(server.service.target._grammars._matchers, "constraint", lambda *_: may_finish.wait() and None)
    with ThreadPoolExecutor(33) as clients:  # more than asyncio has threads
        try:
            held = [clients.submit(server.ask, "Hi", max_tokens=1, extra_body={"regex": "a"}) for _ in range(33)]
            server.await_status(lambda status: len(status["live"]) == 33)
            assert server.ask("Hi", timeout=60).choices[0].message.content == "Free"
            assert not any(request.done() for request in held)
        finally:
            may_finish.set()


def test_a_reply_that_ignores_its_end_keeps_to_the_grammar(scripted):
    reply = scripted().says("Free").ask("Hi", max_tokens=8, extra_body={"regex": "a{3}", "ignore_eos": True})
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("aaa", 8)
