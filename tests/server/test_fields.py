"""A known field that would change the reply works, or is a 400."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from luce_server.protocols.chat_body import ChatBody
from luce_server.protocols.completions import CompletionBody
from luce_server.protocols.messages_body import MessagesBody
from luce_server.protocols.other_fields import ENGINES, FORMS, REFUSED
from luce_server.protocols.responses_body import ResponsesBody
from support.prompts import conversation

HELLO = conversation("user", "Hello")
BODIES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Hello"},
    "messages": {"messages": HELLO},
    "responses": {"input": "Hello"},
}
# For billing, routing, logging and caching, or only for hosted tools. A prompt that cannot fit is refused in any case.
WITHOUT_EFFECT = """access_programs background_options betas billing_policy cache_control diagnostics
    fallback_credit_token fallbacks image inference_geo max_tool_calls metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention resumption safety_identifier server_timeout_minutes service_tier speed
    storage_routing store stream_options truncation user user_profile_id workspace_id"""


@pytest.fixture
def server(scripted):
    return scripted("qwen3_8_v2").says(None)


def post(server, path, **fields):
    return server.send(f"/v1/{path}", BODIES[path] | {"max_tokens": 1} | fields)


def text_of(server, **fields):
    status, reply = post(server, "completions", **{"max_tokens": 24, "temperature": 0} | fields)
    assert status == 200, reply
    return reply["choices"][0]["text"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_create_params.CompletionCreateParamsBase, ChatBody),
        (completion_create_params.CompletionCreateParamsBase, CompletionBody),
        (ResponseCreateParamsBase, ResponsesBody),
        (MessageCreateParamsBase, MessagesBody),
    ],
)
def test_every_field_of_the_official_sdks_has_been_judged(theirs, ours):
    assert not theirs.__annotations__.keys() - {*ours.model_fields, *REFUSED, *FORMS, *WITHOUT_EFFECT.split()}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("mirostat", {"mirostat": 2}),
        ("dry_multiplier", {"extra_body": {"dry_multiplier": 0.8}}),
        ("typical_p", {"options": {"typical_p": 0.5}}),
        ("stop_token_ids", {"stop_token_ids": [5]}),
        ("no_stop_trim", {"no_stop_trim": True}),
        ("n", {"n": 2}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("mcp_servers", {"mcp_servers": [{"name": "files"}]}),
        ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
        ("prompt_cache_options.prewarm", {"prompt_cache_options": {"prewarm": True}}),
        ("context_management", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_lack_is_refused_by_name(server, path, name, fields):
    status, reply = post(server, path, **fields)
    assert status == 400 and reply["error"]["message"].startswith(name)


@pytest.mark.parametrize("path", BODIES)
def test_values_that_ask_for_nothing_pass(server, path):
    neutral = {name: values[0] if values else None for name, values in ENGINES.items() if "." not in name}
    assert post(server, path, **neutral, n=1, echo=False, dry_base=1.75, options={"num_ctx": 4096}, odd=1)[0] == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("messages", {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
        ("messages", {"thinking": {"type": "adaptive", "display": "omitted"}, "metadata": {"user_id": "me"}}),
        ("responses", {"text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"], "store": False}),
        ("chat/completions", {"stream_options": {"include_usage": True}, "user": "me", "tools": [], "stop": []}),
        ("messages", {"output_config": {"effort": "high"}, "thinking": {"type": "enabled", "budget_tokens": 31999}}),
        ("responses", {"reasoning": None, "tools": [{"type": "web_search"}], "prompt_cache_key": "a", "include": []}),
        ("chat/completions", {"thinking": {"type": "enabled", "clear_thinking": False}, "promptCacheKey": "a"}),
    ],
)
def test_what_agents_send_by_default_passes(server, path, fields):
    assert post(server, path, **fields)[0] == 200


def test_llama_servers_and_ollamas_names_for_ours(server):
    bias = {"logit_bias": {str(ord("a")): 60}}
    repeated = text_of(server, **bias)
    for window in (2, 256):
        wanted = text_of(server, **bias, repetition_penalty=100, rep_window=window)
        theirs = {"repeat_penalty": 100, "repeat_last_n": 2 if window == 2 else -1}
        assert text_of(server, **bias, **theirs) == text_of(server, **bias, options=theirs) == wanted != repeated
        repeated = wanted
    assert text_of(server, **bias, max_tokens=None, n_predict=3) == "aaa"
    assert text_of(server, **bias, max_tokens=None, options={"num_predict": 2}) == "aa"
    assert text_of(server, temperature=5, seed=-1) != text_of(server, temperature=5, seed=-1)


@pytest.mark.parametrize(
    "off",
    [
        {"think": False},
        {"enable_thinking": False},
        {"reasoning": {"enabled": False}},
        {"chat_template_args": {"enable_thinking": False}},
    ],
)
def test_other_switches_for_thinking(server, off):
    post(server, "chat/completions", **off)
    assert server.prompts[-1].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "budget", [{"thinking_budget_tokens": 3}, {"thinking_token_budget": 3}, {"reasoning": {"max_tokens": 3}}]
)
def test_other_budgets_for_thinking(server, budget):
    server.says("1" * 40 + "\n</think>\n\nDone.")
    (choice,) = post(server, "chat/completions", max_tokens=200, **budget)[1]["choices"]
    assert choice["message"]["reasoning_content"].startswith("111") and choice["finish_details"]["close_kind"] == "hard"


def test_fields_that_change_the_prompt(server):
    post(server, "chat/completions", verbosity="low")
    assert "Keep your answers brief.|\n|user" in server.prompts[-1]
    post(server, "chat/completions", add_generation_prompt=False)
    assert server.prompts[-1].endswith("user\nHello|\n")
    thought = [*HELLO, {"type": "reasoning", "summary": "Greet."}, *conversation("assistant", "Hi."), *HELLO]
    for context, is_shown in (("all_turns", True), ("current_turn", False)):
        post(server, "responses", input=thought, reasoning={"context": context})
        assert ("Greet." in server.prompts[-1]) == is_shown
    noted = [*HELLO, {"role": "system", "content": "Whisper.", "clear_at": "next_user_message"}]
    for messages in (noted, noted + conversation("assistant", "Hi.") + HELLO):
        post(server, "messages", messages=messages)
        assert ("Whisper." in server.prompts[-1]) == (messages is noted)


def test_what_a_message_itself_may_ask_for(server):
    old, new = ({"name": name, "input_schema": {"type": "object"}} for name in ("old_tool", "new_tool"))
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old_tool"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes, "output_config": {"effort": "low"}}]
    post(server, "messages", messages=messages, tools=[old], output_config={"effort": "high"})
    prompt = server.prompts[-1]
    assert "new_tool" in prompt and "old_tool" not in prompt and "set to low" in prompt and "Hello|" in prompt
    assert post(server, "responses", input=[*HELLO, {"type": "configuration_update"}])[0] == 400
    assert post(server, "chat/completions", messages=[HELLO[0] | {"images": ["AAAA"]}])[0] == 400


def test_a_final_message_is_continued_on_request(server):
    begun = [*HELLO, {"role": "assistant", "content": "One, ", "reasoning_content": "Count."}]
    fields = {"messages": begun, "continue_final_message": True, "max_tokens": 9}
    for more in ({}, {"add_generation_prompt": False}):
        (choice,) = post(server.says("two"), "chat/completions", **fields, **more)[1]["choices"]
        assert choice["message"]["content"] == "two"
        assert server.prompts[-1].endswith("Hello|\n|assistant\n<think>\nCount.\n</think>\n\nOne, ")
    for wrong in ({"add_generation_prompt": True}, {"messages": HELLO}, {"response_format": {"type": "json_object"}}):
        assert post(server, "chat/completions", **fields | wrong)[0] == 400
    started = conversation("user", "Hello", "assistant", "1234")
    counted = server.send("/v1/messages/count_tokens", {"messages": started})[1]["input_tokens"]
    usage = post(server, "messages", messages=started)[1]["usage"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]
    post(server, "chat/completions", messages=begun)
    assert server.prompts[-1].endswith("One,|\n|assistant\n<think>\n")
