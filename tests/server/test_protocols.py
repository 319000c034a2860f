"""Each protocol through its official SDK, which checks every reply and event against its types."""

import json

import anthropic
import numpy as np
import openai
import pytest
import torch

from pflash.errors import PflashError
from pflash.models.model_file import ModelFile
from support.prompts import conversation
from support.scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, scripted_server, xml_call

HELLO = conversation("user", "Hello")
CALLS = [{"city": "東京 👍", "days": 2}, {"city": "12", "days": 3}]
BUSY = "Hm.\n</think>\n\nLooking.\n\n" + "\n".join(xml_call("weather", **call) for call in CALLS)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def chat(server, stream, **fields):
    if not stream:
        return server.client.chat.completions.create(model="any", **fields)
    with server.client.chat.completions.stream(model="any", **fields) as events:
        return events.until_done().current_completion_snapshot


def message(server, stream, **fields):
    fields = {"model": "any", "max_tokens": 300} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def response(server, stream, **fields):
    if not stream:
        return server.client.responses.create(model="any", **fields)
    with server.client.responses.stream(model="any", **fields) as events:
        return list(events)[-1].response


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_chat_completions_carry_reasoning_text_and_calls(scripted, stream):
    (choice,) = chat(scripted("qwen3_8").says(BUSY), stream, messages=HELLO, tools=CHAT_TOOLS).choices
    said = choice.message
    assert (said.reasoning_content, said.content, choice.finish_reason) == ("Hm.", "Looking.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == CALLS
    assert len({call.id for call in said.tool_calls}) == 2


def test_messages_carry_them(scripted, stream):
    reply = message(scripted("qwen3_8").says(BUSY), stream, messages=HELLO, tools=MESSAGES_TOOLS)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert thinking.signature and [call.input for call in calls] == CALLS


def test_responses_carry_them(scripted, stream):
    reply = response(scripted("qwen3_8").says(BUSY), stream, input="Hello", tools=RESPONSES_TOOLS)
    reasoning, _, *calls = reply.output
    assert (reasoning.summary[0].text, reply.output_text, reply.status) == ("Hm.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CALLS


def test_a_reply_of_calls_alone_has_no_empty_text(scripted, stream):
    server = scripted().says(xml_call("weather", **CALLS[0]))
    assert [block.type for block in message(server, stream, messages=HELLO, tools=MESSAGES_TOOLS).content] == [
        "tool_use"
    ]


def test_custom_tools_take_free_text_and_hosted_ones_are_ignored(scripted, stream):
    patch = '*** Begin Patch\n+print("a")\n*** End Patch'
    tools = [{"type": "custom", "name": "apply_patch", "description": "Edits."}, {"type": "web_search"}]
    server = scripted().says(xml_call("apply_patch", input=patch))
    (call,) = response(server, stream, input="Hello", tools=tools).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", patch)
    assert "web_search" not in server.prompts[-1]

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied."}
    response(server, stream, input=[*HELLO, call.to_dict(), result], tools=tools)
    assert server.script in server.prompts[-1] and "Applied." in server.prompts[-1]


def test_why_a_reply_ended(scripted, stream):
    server = scripted().says("1234 END 56")
    stopped = message(server, stream, messages=HELLO, stop_sequences=[" END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1234", "stop_sequence", " END")
    assert message(server, stream, messages=HELLO).stop_reason == "end_turn"
    assert message(server, stream, messages=HELLO, max_tokens=2).stop_reason == "max_tokens"
    cut = response(server, stream, input="Hello", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "12")


def test_no_delta_splits_a_character_or_begins_a_stop_string(scripted):
    chunks = scripted().says("語👍<a<b>c").ask("Hello", stream=True, stop="<b>", max_tokens=50)
    assert [text for chunk in chunks for choice in chunk.choices if (text := choice.delta.content)] == [
        "語",
        "👍",
        "<a",
    ]


def test_a_final_assistant_message_is_continued(scripted):
    server = scripted().says(" two")
    assert message(server, False, messages=HELLO + conversation("assistant", "One,")).content[0].text == " two"
    assert server.prompts[-1].endswith("assistant\nOne,")


def test_overflow_in_each_protocols_words(scripted, stream):
    server, long = scripted(), conversation("user", "1" * 9000)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 90\d\d tokens > \d+ maximum"):
        message(server, stream, messages=long)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as raised:
        response(server, stream, input=long)
    assert raised.value.code == "context_length_exceeded"
    with server.open("/v1/responses", {"input": long, "stream": True}, {"originator": "codex_cli_rs"}) as events:
        failed = json.loads(events.read().partition(b"event: response.failed\ndata: ")[2].partition(b"\n")[0])
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_a_limit_that_does_not_fit_is_never_lowered_in_silence(scripted):
    server, long = scripted(max_context=400).says("1" * 500), conversation("user", "1" * 200)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.ask(long, max_tokens=300)
    assert message(server, False, messages=long, max_tokens=300).stop_reason == "model_context_window_exceeded"


def test_an_engine_error_fails_that_request_alone(scripted, stream):
    server = scripted().says(PflashError("the card fell off"))
    for send, fields in ((chat, {"messages": HELLO}), (message, {"messages": HELLO}), (response, {"input": "Hi"})):
        with pytest.raises((openai.APIError, anthropic.APIError), match="the card fell off"):
            send(server, stream, **fields)
    assert server.says("ok").ask("Hello").choices[0].message.content == "ok"


def test_images_are_refused_only_in_the_newest_user_message(scripted):
    server, shown = scripted().says("ok"), conversation("user", [IMAGE, {"type": "text", "text": "See?"}])
    with pytest.raises(anthropic.BadRequestError, match="newest user message has image content"):
        message(server, False, messages=shown)
    used = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = [{"type": "text", "text": "And?"}, {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}]
    message(server, False, messages=shown + conversation("assistant", [used], "user", result))
    assert server.prompts[-1].count("[image omitted") == 2 and "omitted" not in server.prompts[-1].partition("And?")[2]


def test_counting_and_the_lists_of_models(scripted):
    server, fields = scripted().says("ok"), {"messages": HELLO, "system": "Be brief.", "tools": MESSAGES_TOOLS}
    usage = [message(server, False, **fields).usage for _ in range(2)][1]
    counted = server.anthropic.messages.count_tokens(model="any", **fields).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens and usage.input_tokens == 1
    assert [model.id for model in server.anthropic.models.list()] == [server.client.models.retrieve("luce").id]
    (codex,) = server.send("/v1/models?client_version=1.0")[1]["models"]
    assert (codex["slug"], codex["context_window"], codex["supports_parallel_tool_calls"]) == ("luce", 8192, True)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_give_the_logprobs_of_transformers(seeded):
    model, prompt = seeded("qwen3"), "<|im_start|>user\nhello there"
    tokenizer = ModelFile(model.gguf).tokenizer
    given = tokenizer.encode_parts([tokenizer.reserved["<|im_start|>"], "user\nhello there"])[0].tolist()
    tokens = model.reference.generate(torch.tensor([given]), max_new_tokens=6, do_sample=False)[0].tolist()
    wanted = torch.tensor(model.logits(tokens)[len(given) - 1 : -1]).log_softmax(-1).topk(3).values.numpy()

    with scripted_server(model.gguf, max_context=512) as server:
        # The SDK's type for a streamed chunk demands a finish_reason, which OpenAI's own chunks lack.
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
        fields = {"model": "any", "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 3}
        (whole,) = server.client.completions.create(**fields).choices
        chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **fields)]
    np.testing.assert_allclose([list(top.values()) for top in whole.logprobs.top_logprobs], wanted, atol=0.02)
    np.testing.assert_allclose(whole.logprobs.token_logprobs, wanted[:, 0], atol=0.02)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == whole.logprobs.tokens
