"""Scripted Gemma models with their published templates, through each protocol's own client."""

import json

import jsonschema
import ollama
import pytest

from pflash.config.resolve import resolve_settings
from support.gemma import small_vocabulary
from support.gguf_editing import rewrite
from support.prompts import conversation, template_file
from support.scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, WEATHER, gemma_call, scripted_server, serving
from support.talks import document

ASKED, OSLO, ROME = conversation("user", "Rain?"), {"city": 'O"slo\n語', "days": 2}, {"city": "Rome", "days": 1}
CALLS = gemma_call("weather", **OSLO) + gemma_call("weather", **ROME)
STEP = f"<|channel>thought\nHm.\n<channel|>I will look.{CALLS}<|tool_response>made up"
SUPPRESSED = "~"


def gemma_server(architecture, template, synthetic, folder):
    words = small_vocabulary(architecture)
    metadata = {"tokenizer.ggml.suppress_tokens": [words.tokens.index(SUPPRESSED), 10**6]}
    model = rewrite(synthetic(f"tiny-{architecture}"), folder / "model.gguf", metadata)
    return scripted_server(model, chat_template_file=template_file(template))


@pytest.fixture(scope="module")
def server(synthetic, tmp_path_factory):
    with gemma_server("gemma4", "gemma4_v10", synthetic, tmp_path_factory.mktemp("gemma")) as started:
        yield started


def assert_the_turn_goes_on(server):
    """With what the model wrote, then both results, and its channel opened. Control tokens are shown as bars."""
    results = "".join(f'<|tool_response>response:weather{{value:<|"|>{it}<|"|>}}<tool_response|>' for it in "AB")
    assert server.prompts[-1].endswith(
        "|model\n" + STEP.partition("<|tool_response>")[0] + results + "<|channel>thought\n"
    )


def test_a_tool_loop_with_chat_completions(server):
    fields = {"model": "any", "tools": CHAT_TOOLS, "max_tokens": 300, "reasoning_effort": "low"}
    (choice,) = server.says(STEP).client.chat.completions.create(messages=ASKED, **fields).choices
    said = choice.message
    assert (said.reasoning_content, said.content, choice.finish_reason) == ("Hm.", "I will look.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == [OSLO, ROME]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": it} for call, it in zip(said.tool_calls, "AB", strict=True)
    ]
    server.says("Both.\n<channel|>Dry.<turn|>more")
    (choice,) = server.client.chat.completions.create(messages=[*ASKED, said.to_dict(), *results], **fields).choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("Both.", "Dry.", "stop")
    assert_the_turn_goes_on(server)


def test_a_tool_loop_with_responses(server):
    fields = {"model": "any", "tools": RESPONSES_TOOLS, "max_output_tokens": 300, "reasoning": {"effort": "low"}}
    with server.says(STEP).client.responses.stream(input=ASKED, **fields) as events:
        output = events.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert [json.loads(call.arguments) for call in output[2:]] == [OSLO, ROME]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": it}
        for call, it in zip(output[2:], "AB", strict=True)
    ]
    server.says("").client.responses.create(input=[*ASKED, *output, *results], **fields)
    assert_the_turn_goes_on(server)


def test_a_tool_loop_with_anthropic(server):
    fields = {"model": "any", "tools": MESSAGES_TOOLS, "max_tokens": 300, "thinking": {"type": "adaptive"}}
    with server.says(STEP).anthropic.messages.stream(messages=ASKED, **fields) as events:
        blocks = events.get_final_message().content
    assert (blocks[0].thinking, blocks[1].text, [call.input for call in blocks[2:]]) == (
        "Hm.",
        "I will look.",
        [OSLO, ROME],
    )
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": it}
        for call, it in zip(blocks[2:], "AB", strict=True)
    ]
    server.says("").anthropic.messages.create(
        messages=ASKED + conversation("assistant", blocks, "user", results), **fields
    )
    assert_the_turn_goes_on(server)


def test_a_tool_loop_with_ollama(server):
    client, fields = ollama.Client(server.says(STEP).url), {"tools": CHAT_TOOLS, "think": True}
    said = client.chat("luce", ASKED, **fields).message
    assert [call.function.arguments for call in said.tool_calls] == [OSLO, ROME]
    server.says("")
    client.chat("luce", [*ASKED, said, *({"role": "tool", "content": it} for it in "AB")], **fields)
    assert_the_turn_goes_on(server)


def test_a_thought_after_some_text_is_a_block_of_its_own(server):
    fields = {"model": "any", "messages": ASKED, "max_tokens": 40}
    with server.says("So<|channel>thought\nHm.<channel|>yes.").anthropic.messages.stream(**fields) as events:
        assert [block.type for block in events.get_final_message().content] == ["text", "thinking", "text"]
    with server.client.responses.stream(model="any", input=ASKED, max_output_tokens=40) as events:
        assert events.get_final_response().output_text == "Soyes."


@pytest.mark.parametrize("thought", ["111", None])
def test_a_budget_closes_the_channel(server, thought):
    server.says("<|channel>thought\n" + "1" * 60 + "<channel|>Done.")
    label = len(server.service.renderer.tokenizer.encode("thought\n")[0])
    thinking = {"type": "enabled", "budget_tokens": 1 if thought is None else 1 + label + len(thought)}
    (choice,) = server.ask("Hi", max_tokens=200, extra_body={"thinking": thinking}).choices
    assert (getattr(choice.message, "reasoning_content", None), choice.message.content) == (thought, "Done.")
    assert choice.finish_details["close_kind"] == "hard"


@pytest.mark.parametrize("script", [None, "<|channel>thought\nHm.<channel|>No."])
def test_random_weights_are_held_to_a_named_tool_and_to_a_schema(server, script):
    fields = {"max_tokens": 200, "temperature": 1, "seed": 0, "reasoning_effort": "low" if script else "none"}
    named = {"type": "function", "function": {"name": "weather"}}
    (call,) = (
        server.says(script)
        .ask("Hi", tools=CHAT_TOOLS, tool_choice=named, parallel_tool_calls=False, **fields)
        .choices[0]
        .message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": WEATHER}}
    jsonschema.validate(
        json.loads(server.ask("Hi", response_format=form, **fields).choices[0].message.content), WEATHER
    )


def test_tool_choice_none_keeps_the_tools_in_the_prompt(server):
    said = server.says(CALLS).ask("Hi", tools=CHAT_TOOLS, tool_choice="none").choices[0].message
    assert not said.tool_calls and "<|tool_call>" not in said.content and "declaration:weather" in server.prompts[-1]


def test_a_token_that_the_file_suppresses_is_never_drawn(server):
    tokens = server.says(None).service.renderer.tokenizer.vocabulary.tokens
    bias = {tokens.index(SUPPRESSED): 100, tokens.index("7"): 50}
    assert server.ask("Hi", logit_bias=bias, max_tokens=3).choices[0].message.content == "777"


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_a_drafter_with_another_tokenizer_shortens_a_result_and_the_view_stays_cached(synthetic, architecture):
    flags = {"port": "0", "threads": "1", "threshold": "600", "chat_template_file": str(template_file(architecture))}
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = "".join(f"{line} 語 👍  <b>é</b>\n" for line in document(60).splitlines())
    messages = [
        *ASKED,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]
    with serving(
        str(synthetic(f"tiny-{architecture}")), resolve_settings(flags, drafter=str(synthetic("tiny-llama")))
    ) as server:
        first = server.says("Dry.").ask(messages, tools=CHAT_TOOLS).usage
        served, kept = first.timings["effective_prompt_tokens"], server.prompts[-1]
        assert served < first.prompt_tokens * 0.7 and "Rain?" in kept and "\ufffd" not in kept
        assert sum(line in kept for line in result.splitlines()) >= 2
        later = server.ask(messages + conversation("assistant", "Dry.", "user", "Thanks."), tools=CHAT_TOOLS).usage
        assert later.prompt_tokens_details.cached_tokens > served - 8


def test_gemma_3_calls_tools_by_our_note(synthetic, tmp_path):
    with gemma_server("gemma3", "gemma3", synthetic, tmp_path) as server:
        call = json.dumps({"name": "weather", "arguments": ROME})
        server.says(f"<b>So</b>:\n\n  a\n<tool_call>\n{call}\n</tool_call><end_of_turn>more")
        said = server.ask("<start_of_turn>\n\n<b>", tools=CHAT_TOOLS, max_tokens=200).choices[0].message
        assert (said.content, json.loads(said.tool_calls[0].function.arguments)) == ("<b>So</b>:\n\n  a", ROME)
        assert server.prompts[-1].endswith("<start_of_turn>\n\n<b>|\n|model\n")
        forced = server.says(None).ask(
            "Hi", tools=CHAT_TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=200
        )
        jsonschema.validate(json.loads(forced.choices[0].message.tool_calls[0].function.arguments), WEATHER)
