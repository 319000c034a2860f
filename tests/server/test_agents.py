"""Whole conversations, in the shapes that Claude Code and Codex send."""

from itertools import pairwise

import pytest

from support.prompts import conversation
from support.scripted import xml_call
from support.talks import document

COMPRESSING = {"compresses": True, "threshold": 1000, "max_context": 32768}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "number"}}}
TEMPLATES = ["qwen3", "qwen3_8", "qwen3_coder"]
STEPS = ["a.py", "b.py", None, "c.py", None]  # a file to read, or an answer and the user's next wish


def script(template, path):
    call = xml_call("Read", path=path)
    if template == "qwen3":
        call = f'<tool_call>\n{{"name": "Read", "arguments": {{"path": "{path}"}}}}\n</tool_call>'
    thought = {"qwen3": "<think>\nHm.\n</think>\n\n", "qwen3_8": "Hm.\n</think>\n\n"}.get(template, "")
    return thought + (f"Reading.\n\n{call}" if path else "Done.")


def assert_every_later_turn_hits(timings):
    assert len(timings) == len(STEPS) and "pflash" in timings[-1]
    for step, (before, now) in zip(STEPS, pairwise(timings), strict=False):
        # After a new wish, a template may drop the reasoning since the one before it.
        least = before if step else timings[0]
        assert now["cached_prefix_tokens"] >= least["effective_prompt_tokens"] - 12


@pytest.mark.parametrize("template", TEMPLATES)
def test_claude_code(scripted, template):
    server, timings = scripted(template, **COMPRESSING), []
    reminder = {"type": "text", "text": "<system-reminder>Today is Monday.</system-reminder>"}
    messages = conversation("user", [reminder, {"type": "text", "text": "Fix item7."}])
    for turn, path in enumerate(STEPS):
        marked = {"cache_control": {"type": "ephemeral"}}
        *earlier, last = messages
        with server.says(script(template, path)).anthropic.beta.messages.stream(
            model="claude-any",
            max_tokens=32000,
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn}a{turn};"},
                {"type": "text", "text": document(20, "rule")} | marked,
            ],
            messages=[*earlier, last | {"content": [block | marked for block in last["content"]]}],
            tools=[{"name": "Read", "description": "Reads.", "input_schema": SCHEMA}],
            metadata={"user_id": f"session-{turn}"},
            thinking={"type": "adaptive"},
        ) as events:
            timings += [event.usage.timings for event in events if event.type == "message_delta"]
            reply = events.get_final_message()
        answer = {"type": "text", "text": "Now item30."}
        if path:
            answer = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": document(90, path[0])}
        messages += conversation("assistant", [block.to_dict() for block in reply.content], "user", [answer])
    assert_every_later_turn_hits(timings)


@pytest.mark.parametrize("template", TEMPLATES)
def test_codex(scripted, template):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    server, timings = scripted(template, **COMPRESSING), []
    items = [said("developer", "Ask first."), said("user", "<environment_context/>"), said("user", "Fix item7.")]
    for path in STEPS:
        *_, completed = server.says(script(template, path)).client.responses.create(
            model="luce",
            instructions=document(20, "law"),
            input=items,
            tools=[{"type": "function", "name": "Read", "parameters": SCHEMA, "strict": False}, {"type": "web_search"}],
            tool_choice="auto",
            parallel_tool_calls=False,
            reasoning={"effort": "medium", "summary": "auto"},
            store=False,
            stream=True,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="thread",
            service_tier="default",
        )
        output = completed.response.output
        timings.append(completed.response.usage.timings)
        items += [item.to_dict() for item in output]
        if path:
            items += [{"type": "function_call_output", "call_id": output[-1].call_id, "output": document(90, path[0])}]
        else:
            items += [said("developer", "You may now edit."), said("user", "Now item30.")]
    assert_every_later_turn_hits(timings)


def test_one_prompt_keeps_the_same_spans_through_every_protocol(scripted):
    server, text = scripted(**COMPRESSING).says("x"), f"{document(200)}\n\nWhich line tells of item70?"
    served = []
    chat = {"messages": conversation("user", text)}
    for path, body in {
        "chat/completions": chat,
        "messages": chat,
        "responses": {"input": text},
        "completions": {"prompt": text},
    }.items():
        server.service.forget()
        assert server.send(f"/v1/{path}", body)[0] == 200
        served.append(server.prompts[-1])
    assert served[0] == served[1] == served[2] == f"|user\n{served[3]}|\n|assistant\n"
    assert len(served[3]) < len(text) / 2
