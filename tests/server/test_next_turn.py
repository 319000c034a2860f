"""What is read ahead after a reply is what the next prompt begins with, under published templates."""

import json

import pytest

from luce_server.exchange import Call, Request
from luce_server.next_turn import Transcript, next_beginning
from luce_server.protocols.fields import function_call
from pflash.models.tokenizer import UNBOUNDED, shared_length
from pflash.prompt.chat import parse_chat
from pflash.replies.parser import Piece
from support.prompts import conversation, real_template, renderer
from support.scripted import CHAT_TOOLS
from support.talks import document

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_8", "qwen3_coder", "smollm2", "llama3_1", "gemma3", "mistral"]
TEMPLATES += ["gemma4_v6", "gemma4_v10"]
ANSWER, ARGUMENTS = document(3, "answer") + "\n", json.dumps({"city": "Zürich", "days": 2})
ASKED = conversation("system", "Be brief.", "user", document(12))
EARLIER_STEP = [
    {"role": "assistant", "content": "", "tool_calls": [function_call("aaaaaaaaa", "weather", ARGUMENTS)]},
    {"role": "tool", "tool_call_id": "aaaaaaaaa", "content": "Rain."},
]


def renderer_of(template):
    return renderer(real_template(template), "gemma4" if template.startswith("gemma4") else "qwen35")


def predicted(template, messages, calls):
    chat = parse_chat(messages, CHAT_TOOLS)
    transcript = Transcript(Request("id", chat))
    for event in [Piece("reasoning", "Let me "), Piece("reasoning", "think."), Piece("text", ANSWER)]:
        transcript.add(event)
    for call in calls:
        for event in [
            Call("call", "weather", call),
            Piece("arguments", ARGUMENTS[:5]),
            Piece("arguments", ARGUMENTS[5:]),
        ]:
            transcript.add(event)
    return next_beginning(renderer_of(template), chat, transcript.message_after(chat, True), UNBOUNDED)


@pytest.mark.parametrize("calls", [[], ["bbbbbbbbb"], ["bbbbbbbbb", "ccccccccc"]], ids=["user", "result", "results"])
@pytest.mark.parametrize("history", ["first", "with reasoning", "without reasoning"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_next_prompt_begins_with_it_and_it_holds_the_reply(template, history, calls):
    reasoning = {} if history == "without reasoning" else {"reasoning_content": "Let me think."}
    messages = ASKED + ([] if history == "first" else [EARLIER_STEP[0] | reasoning, EARLIER_STEP[1]])
    reply = {"role": "assistant", "content": ANSWER} | reasoning
    reply["tool_calls"] = [function_call(call, "weather", ARGUMENTS) for call in calls]
    following = [{"role": "tool", "tool_call_id": call, "content": "Sun."} for call in calls]
    sent = [*messages, reply, *(following or conversation("user", "Sun?"))]
    prompt = renderer_of(template).prompt(parse_chat(sent, CHAT_TOOLS))

    reading = predicted(template, messages, calls)
    assert shared_length(reading.tokens, prompt.tokens) == len(reading.tokens)
    assert prompt.rendering.text.index(b"Sun") - prompt.offsets[len(reading.tokens)] < 64


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_client_that_changes_the_reply_still_finds_a_stop_after_its_own_messages(template):
    reading = predicted(template, ASKED, [])
    changed = parse_chat(ASKED + conversation("assistant", "Other words.", "user", "And?"), CHAT_TOOLS)
    prompt = renderer_of(template).prompt(changed)
    assert prompt.token_span(prompt.spans[1].content).end - 1 <= reading.stops[-1]
    assert reading.stops[-1] <= shared_length(reading.tokens, prompt.tokens)
