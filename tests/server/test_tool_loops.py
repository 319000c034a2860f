"""The README's command, with Qwen3.8's current template, serves an agent through each official SDK. No model follows
a script here, so calls are forced and reasoning is cut short."""

import json
from itertools import pairwise

import pytest

from support.prompts import conversation, template_file
from support.servers import running_server
from support.talks import document

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "enum": ["a.txt", "b.txt"]}},
    "required": ["path"],
    "additionalProperties": False,
}
TOOL = {"name": "read", "description": "Reads a file."}
TASK = conversation("user", "Read the files. Which line tells of item7?")
COMMON = {"model": "any", "extra_body": {"temperature": 0, "thinking": {"type": "enabled", "budget_tokens": 8}}}


def by_chat_completions(server, history, result):
    """Adds a reply to the history, and `result` if a call is wanted. Gives the reasoning, arguments and timings."""
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": "read"}} if result else "auto"
    reply = server.client.chat.completions.create(
        messages=history, tools=tools, tool_choice=choice, max_tokens=160 if result else 24, **COMMON
    )
    said = reply.choices[0].message
    calls = said.tool_calls or []
    history += [said.to_dict(), *({"role": "tool", "tool_call_id": call.id, "content": result} for call in calls)]
    return said.reasoning_content, [json.loads(call.function.arguments) for call in calls], reply.usage.timings


def by_messages(server, history, result):
    choice = {"type": "tool", "name": "read"} if result else {"type": "auto"}
    tools = [TOOL | {"input_schema": SCHEMA}]
    reply = server.anthropic.messages.create(
        messages=history, tools=tools, tool_choice=choice, max_tokens=160 if result else 24, **COMMON
    )
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
    history += conversation("assistant", [block.to_dict() for block in reply.content], "user", results)
    return reply.content[0].thinking, [call.input for call in calls], reply.usage.timings


def by_responses(server, history, result):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}]
    choice = {"type": "function", "name": "read"} if result else "auto"
    reply = server.client.responses.create(
        input=history, tools=tools, tool_choice=choice, max_output_tokens=160 if result else 24, **COMMON
    )
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [item.to_dict() for item in reply.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": result} for call in calls]
    return reply.output[0].summary[0].text, [json.loads(call.arguments) for call in calls], reply.usage.timings


@pytest.fixture(scope="module", params=["hybrid", pytest.param("SmolLM2", marks=pytest.mark.hub)])
def server(request, synthetic, smollm):
    is_real = request.param == "SmolLM2"
    model = smollm("135M") if is_real else synthetic("tiny-qwen35", "q8_0")
    flags = ["--max-ctx", 2048] if is_real else ["--max-ctx", 4096, "--prefill-drafter", model]
    flags += ["--chat-template-file", template_file("qwen3_8_v2")]
    with running_server(model, "--pflash", "on", "--prefill-skip-park", *flags) as started:
        yield started


@pytest.mark.parametrize("step", [by_chat_completions, by_messages, by_responses])
def test_a_compressed_tool_loop_with_reasoning(server, step):
    def latest_tokens():
        return server.await_status(lambda status: not status["live"])["recent"][0]["tokens"]

    history, thoughts, timings = list(TASK), [], []
    for result in (document(70), "The file is empty."):
        reasoning, calls, timing = step(server, history, result)
        assert reasoning.strip() and calls in ([{"path": "a.txt"}], [{"path": "b.txt"}])
        thoughts.append(json.dumps(reasoning))
        timings.append(timing)
    sent = json.dumps(history)
    timings.append(step(server, history, None)[2])
    assert latest_tokens()["served"] < latest_tokens()["prompt"] - 300
    for before, now in pairwise(timings):
        assert now["cached_prefix_tokens"] >= before["effective_prompt_tokens"] - 16

    # Had the model first thought for longer than the context, that would give way.
    step(server, json.loads(sent.replace(thoughts[0], json.dumps(document(500, "thought")), 1)), None)
    assert latest_tokens()["served"] < 2048 and latest_tokens()["prompt"] > 4096
