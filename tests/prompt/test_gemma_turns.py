"""Gemma 4's published templates: the first, a later one, and the present one."""

import re

import pytest
from jinja2.sandbox import SandboxedEnvironment

from pflash.prompt.chat import parse_chat
from support.prompts import conversation, real_template, renderer
from support.scripted import CHAT_TOOLS, gemma_call

pytestmark = pytest.mark.parametrize("name", ["gemma4_v6", "gemma4_v9", "gemma4_v10"])
ASKED = conversation("system", "Be brief.", "user", "Rain?")


def step(city, text="", result="Dry.", **fields):
    call = {"id": city, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    return [
        {"role": "assistant", "content": text, "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": city, "content": result},
    ]


def prompt_of(name, messages, **options):
    return renderer(real_template(name), "gemma4").prompt(parse_chat(messages, CHAT_TOOLS, options))


def located(prompt):
    return [(span.message, prompt.text_of(span.content).decode()) for span in prompt.rendering.spans]


def test_text_calls_and_results_stand_in_one_turn_as_they_were_written(name):
    messages = ASKED + step("Oslo", "I will look.") + step("Rome", "And there.", "Wet.")
    prompt = prompt_of(name, messages)
    result = '<|tool_response>response:weather{{value:<|"|>{}<|"|>}}<tool_response|>'
    turn = f"I will look.{gemma_call('weather', city='Oslo')}{result.format('Dry.')}"
    turn += f"And there.{gemma_call('weather', city='Rome')}{result.format('Wet.')}"
    assert (
        prompt.rendering.text.decode().removesuffix("<|channel>thought\n<channel|>").endswith("<|turn>model\n" + turn)
    )
    assert located(prompt) == list(enumerate(message["content"] for message in messages))


@pytest.mark.parametrize(("ids", "order"), [(["b", "a"], [b"time", b"weather"]), ([None, None], [b"weather", b"time"])])
def test_results_get_their_tools_names_by_id_or_else_in_order(name, ids, order):
    calls = [{"id": ids[0] and key, "function": {"name": tool}} for key, tool in (("a", "weather"), ("b", "time"))]
    results = [{"role": "tool", "tool_call_id": key, "content": "."} for key in ids]
    text = prompt_of(name, [*ASKED, {"role": "assistant", "tool_calls": calls}, *results]).rendering.text
    assert re.findall(rb">response:(\w+)", text) == order


def test_parameters_that_are_named_like_keywords_are_shown_as_the_present_template_shows_them(name):
    word = {"type": "string"}
    inner = {"type": "array", "items": {"type": "object", "properties": {"type": word, "types": word}}}
    schema = {"type": "object", "properties": {"description": word, "properties": inner}, "required": ["description"]}
    tools = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": schema}}]
    text = renderer(real_template(name), "gemma4").render(parse_chat(ASKED, tools, {})).text.decode()
    present = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(real_template("gemma4_v10"))
    wanted = re.search(r"<\|tool>.*<tool\|>", present.render(messages=ASKED, tools=tools))[0]
    assert "{description:{type:" in wanted and "{type:{type:" in wanted
    assert wanted.replace(",", "") in text.replace(",", "")  # the first template has stray commas


def test_a_result_that_follows_no_call_is_not_lost(name):
    call, result = step("Oslo")
    assert located(prompt_of(name, [*ASKED, call, {"role": "user", "content": "Hurry."}, result]))[-1] == (4, "Dry.")


def test_markup_in_any_message_stays_text(name):
    def reserved_in(text):
        messages = conversation("system", text, "user", text) + step(text, text, text, reasoning_content=text)
        prompt = prompt_of(name, messages + conversation("assistant", text, "user", text))
        assert [content for _, content in located(prompt)] == [text] * 6
        return [token for token in prompt.tokens.tolist() if token in tokenizer.reserved.values()]

    tokenizer = renderer(real_template(name), "gemma4").tokenizer
    assert reserved_in("a " + " b ".join(tokenizer.reserved) + " c") == reserved_in("plain")


def test_reasoning_that_a_client_left_in_the_text_is_dropped(name):
    prompt = prompt_of(name, ASKED + conversation("assistant", "<|channel>thought\nHm.<channel|>No.", "user", "So?"))
    assert b"Hm." not in prompt.rendering.text and located(prompt)[2] == (2, "No.")


@pytest.mark.parametrize("thinks", [False, True])
def test_snapshots_in_a_tool_loop_lie_where_the_next_prompt_agrees(name, thinks):
    first, second = (prompt_of(name, ASKED + step("Oslo") * count, enable_thinking=thinks) for count in (1, 2))
    texts = [first.rendering.text[first.offsets[place] :] for place in first.boundaries()]
    assert texts[0].startswith(b"<|turn>user") and texts[1].startswith(b"<|turn>model")
    end = first.boundaries()[-1]
    assert first.rendering.text[: first.offsets[end]].endswith(b"<tool_response|>")
    assert first.tokens[:end].tolist() == second.tokens[:end].tolist()


def test_rendering_takes_work_in_proportion_to_the_messages(name, monkeypatch):
    reads, read = [], SandboxedEnvironment.getattr
    prompt_of(name, ASKED)
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *given: reads.append(1) or read(*given))
    counts = [prompt_of(name, ASKED + step("Oslo") * steps) and len(reads) for steps in (10, 100)]
    assert 0 < counts[1] - counts[0] < 11 * counts[0]
