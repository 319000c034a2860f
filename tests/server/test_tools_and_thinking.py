"""Steering and parsing, under the published templates."""

import json

import jsonschema
import openai
import pytest

from support.prompts import conversation
from support.scripted import CHAT_TOOLS, WEATHER, xml_call

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_8", "qwen3_coder", "llama3_1"]
OTHER = {"type": "function", "function": {"name": "other", "parameters": {"type": "object", "properties": {}}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": WEATHER}}
LONG_THOUGHT = "1" * 60 + "\n</think>\n\nDone."
SHORT = {"max_tokens": 200, "temperature": 1, "extra_body": {"thinking": {"type": "enabled", "budget_tokens": 4}}}


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("template", TEMPLATES)
def test_random_weights_are_held_to_a_named_tool_and_to_a_schema(scripted, template):
    server, named = scripted(template).says(None), {"type": "function", "function": {"name": "weather"}}
    for seed in range(4):
        reply = server.ask("Hi", tools=[OTHER, *CHAT_TOOLS], tool_choice=named, seed=seed, **SHORT)
        ((name, arguments),) = calls_of(reply)
        assert (name, reply.choices[0].finish_reason) == ("weather", "tool_calls")
        jsonschema.validate(arguments, WEATHER)
        text = server.ask("Hi", response_format=FORMAT, seed=seed, **SHORT).choices[0].message.content
        jsonschema.validate(json.loads(text), WEATHER)


def test_tool_choice_required_none_and_one_at_a_time(scripted):
    two = xml_call("weather", city="Oslo", days=2) + "\n" + xml_call("other")
    server, fields = scripted().says(two), {"tools": [OTHER, *CHAT_TOOLS], "max_tokens": 200}
    both = [("weather", {"city": "Oslo", "days": 2}), ("other", {})]
    assert calls_of(server.ask("Hi", **fields)) == both == calls_of(server.ask("Hi", tool_choice="required", **fields))
    assert calls_of(server.ask("Hi", parallel_tool_calls=False, **fields)) == both[:1]

    refused = server.ask("Hi", tool_choice="none", **fields)
    assert not calls_of(refused) and "<tool_call>" not in refused.choices[0].message.content
    assert server.prompts[-1] == server.prompts[-2]
    assert calls_of(server.says("No call.").ask("Hi", tool_choice="required", parallel_tool_calls=False, **fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not one of the tools"),
        ({"response_format": FORMAT | {"json_schema": {"schema": {"type": "thing"}}}}, "cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused(scripted, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        scripted().ask("Hi", stream=True, **fields)


def test_thinking_switches(scripted):
    server = scripted("qwen3_8").says("x")
    for fields, is_on in [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"effort": "low"}}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}}, False),
    ]:
        message = server.ask("Hi", extra_body=fields).choices[0].message
        assert server.prompts[-1].endswith("<think>\n" if is_on else "</think>\n\n")
        assert message.content == ("" if is_on else "x")


@pytest.mark.setting("effort_low", "effort_medium", "effort_high", "effort_xhigh", "effort_max", "thinking_tokens")
def test_a_budget_closes_the_reasoning(scripted):
    tiers = {"low": 3, "medium": 5, "high": 7, "xhigh": 9, "max": 11}
    server = scripted(
        "qwen3_8", thinking_tokens=20, effort_low=3, effort_medium=5, effort_high=7, effort_xhigh=9, effort_max=11
    )
    asked = [({"reasoning_effort": name}, size) for name, size in tiers.items()]
    asked += [({"reasoning_effort": "low", "thinking": {"budget_tokens": 13}}, 13), ({}, 20)]
    for fields, size in asked:
        (choice,) = server.says(LONG_THOUGHT).ask("Hi", max_tokens=200, extra_body=fields).choices
        assert (choice.message.reasoning_content, choice.message.content) == ("1" * size, "Done.")
        assert choice.finish_details["close_kind"] == "hard"


@pytest.mark.setting("answer_tokens")
@pytest.mark.parametrize(("kept", "thought", "answer"), [(4096, 20, "Done."), (12, 28, "Done."), (0, 40, "")])
def test_room_is_kept_for_the_answer(scripted, kept, thought, answer):
    message = scripted("qwen3_8", answer_tokens=kept).says(LONG_THOUGHT).ask("Hi", max_tokens=40).choices[0].message
    assert (message.reasoning_content, message.content) == ("1" * thought, answer)


@pytest.mark.parametrize("template", TEMPLATES[:-1])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_leaves_the_prefix_alone(scripted, template, role):
    server, first = scripted(template).says("x"), conversation("system", "A", role, "B", "user", "1" * 300)
    earlier = server.ask(first).usage.prompt_tokens
    later = server.ask(first + conversation("assistant", "x", role, "Speak French.", "user", "Again"))
    assert "A\n\nB" in server.prompts[-1] and server.prompts[-1].index("French") > server.prompts[-1].index("111")
    assert later.usage.prompt_tokens_details.cached_tokens > earlier - 12
