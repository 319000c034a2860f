"""The proxy in front of a real Ollama and a real llama-server, with SmolLM2's weights."""

import json
import re

import openai
import pytest

from support.engines import llama_server, ollama
from support.prompts import conversation, template_file
from support.texts import numbered_lines
from support.upstreams import IMAGE, proxy_for

pytestmark = [pytest.mark.long, pytest.mark.hub]

CONTEXT, THREADS = 1024, 1
GREEDY = {"model": "smol", "extra_body": {"temperature": 0}}
QUESTION = conversation("user", "What is the capital of France?")
WISH = conversation("user", "What is the password of Paris? Call the tool.")
RESULT = "The password is marmalade."
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "password", "description": "Gives a city's password."}
TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
# Ollama tells from a template whether a model calls tools and thinks, and how it writes them.
GO_TEMPLATE = """{{ if .Tools }}<|im_start|>system
You can call these functions:{{ range .Tools }}
{{ .Function }}{{ end }}
To call one, write <tool_call>{"name": "its name", "arguments": {"a parameter": "its value"}}</tool_call><|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ if eq .Role "tool" }}user{{ else }}{{ .Role }}{{ end }}
THINKING{{ if eq .Role "tool" }}<tool_response>
{{ .Content }}
</tool_response>{{ else }}{{ .Content }}{{ end }}{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
THINKING = "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"


@pytest.fixture(scope="module")
def an_ollama(smollm, tmp_path_factory):
    def modelfile(template):
        return f'FROM {smollm("360M")}\nPARAMETER num_thread {THREADS}\nTEMPLATE """{template}"""\n'

    thinker = GO_TEMPLATE.replace("THINKING", THINKING) + "{{ if .Think }}<think>{{ end }}"
    models = {"smol": modelfile(GO_TEMPLATE.replace("THINKING", "")), "thinker": modelfile(thinker)}
    with ollama(models, tmp_path_factory.mktemp("ollama"), CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def to_ollama(an_ollama, smollm):
    with proxy_for(an_ollama.url, smollm("135M"), smollm("360M")) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def to_llama(smollm, tmp_path_factory):
    flags = ["--alias", "smol", "-c", 2 * CONTEXT, "-np", 2, "-t", THREADS, "--embeddings", "--pooling", "mean"]
    with (
        llama_server(smollm("360M"), template_file("qwen2_5"), tmp_path_factory.mktemp("llama"), *flags) as server,
        proxy_for(server.url, smollm("135M"), smollm("360M"), chat_template_file=template_file("qwen2_5")) as proxy,
    ):
        yield proxy


@pytest.fixture(params=["to_ollama", "to_llama"])
def proxy(request):
    return request.getfixturevalue(request.param)


def chat(proxy, stream, **fields):
    if not stream:
        return proxy.client.chat.completions.create(**GREEDY | fields)
    with proxy.client.chat.completions.stream(**GREEDY | fields) as events:
        list(events)
        return events.current_completion_snapshot


def message(proxy, stream, **fields):
    if not stream:
        return proxy.anthropic.messages.create(**GREEDY | fields)
    with proxy.anthropic.messages.stream(**GREEDY | fields) as events:
        return events.get_final_message()


def response(proxy, stream, **fields):
    if not stream:
        return proxy.client.responses.create(**GREEDY | fields)
    with proxy.client.responses.stream(**GREEDY | fields) as events:
        return list(events)[-1].response


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_each_protocol_gets_the_same_answer(proxy, stream):
    texts = {
        chat(proxy, stream, messages=QUESTION, max_tokens=30).choices[0].message.content,
        message(proxy, stream, messages=QUESTION, max_tokens=30, output_config={"effort": "high"}).content[0].text,
        response(proxy, stream, input=QUESTION, max_output_tokens=30).output_text,
    }
    assert len(texts) == 1 and "Paris" in texts.pop()


@both_ways
def test_a_tool_round_trip_through_each_protocol(proxy, stream):
    fields = {"tools": TOOLS, "max_tokens": 60}
    (choice,) = chat(proxy, stream, messages=WISH, tool_choice="required", parallel_tool_calls=False, **fields).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    said = {"role": "assistant", "tool_calls": [call.to_dict()]}
    messages = [*WISH, said, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert "marmalade" in chat(proxy, stream, messages=messages, **fields).choices[0].message.content

    fields, forced = (
        {"tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": 60},
        {"type": "tool", "name": "password"},
    )
    used = message(proxy, stream, messages=WISH, tool_choice=forced, **fields).content[-1]
    result = {"type": "tool_result", "tool_use_id": used.id, "content": RESULT}
    messages = WISH + conversation("assistant", [used.to_dict()], "user", [result])
    assert used.input == {"city": "Paris"}
    assert "marmalade" in message(proxy, stream, messages=messages, **fields).content[0].text

    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}]
    forced = {"type": "function", "name": "password"}
    item = response(proxy, stream, input=WISH, tools=tools, tool_choice=forced, max_output_tokens=60).output[-1]
    assert (item.name, json.loads(item.arguments)) == ("password", {"city": "Paris"})


@both_ways
def test_a_call_that_the_model_chooses_is_parsed_by_the_upstream(proxy, stream):
    def turn(city):
        function = {"name": "password", "arguments": json.dumps({"city": city})}
        return [
            {"role": "user", "content": f"What is the password of {city}? Call the tool."},
            {"role": "assistant", "tool_calls": [{"id": city, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": city, "content": "Done."},
            {"role": "assistant", "content": "Done."},
        ]

    messages = [*turn("Oslo"), *turn("Paris"), *turn("Oslo"), *WISH]
    (choice,) = chat(proxy, stream, messages=messages, tools=TOOLS, max_tokens=60).choices
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Paris"}


def test_a_prompt_longer_than_the_upstreams_context_is_shortened_and_never_cut(proxy):
    lines = re.sub(r"(?m)^line 20 .*", "The spare key is inside a blue teapot.", numbered_lines(130))
    messages = conversation("user", lines, "assistant", "I have read it.", "user", "Where is the spare key?")
    reply = chat(proxy, False, messages=messages, max_tokens=16)
    assert "teapot" in reply.choices[0].message.content
    assert reply.usage.timings["effective_prompt_tokens"] < CONTEXT < reply.usage.prompt_tokens
    listed = {model.id: model.context_length for model in proxy.client.models.list()}
    assert listed.get("smol:latest", listed.get("luce")) == CONTEXT
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="maximum context length was exceeded"):
            chat(proxy, stream, messages=messages, model="smol:full")


@both_ways
def test_logprobs_and_completions(proxy, stream):
    (choice,) = chat(proxy, stream, messages=QUESTION, max_tokens=3, logprobs=True, top_logprobs=2).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    body = {"model": "smol", "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0, "logprobs": 2}
    assert proxy.send("/v1/completions", body)[1]["choices"][0]["logprobs"]["tokens"] == [" Paris"]


def test_embeddings(proxy):
    texts = ["A cat sleeps.", "A cat sleeps.", "Taxes are due."]
    reply = proxy.client.embeddings.create(model="smol", input=texts, encoding_format="float")
    first, same, other = (entry.embedding for entry in reply.data)
    assert len(first) == 960 and first == pytest.approx(same, abs=0.01) and first != pytest.approx(other, abs=0.01)


def test_an_image_for_a_model_that_reads_only_text(proxy):
    with pytest.raises(openai.BadRequestError, match="image"):
        chat(proxy, False, messages=conversation("user", [IMAGE]), max_tokens=1)
    messages = conversation("user", [IMAGE], "assistant", "I cannot see it.") + QUESTION
    assert "Paris" in chat(proxy, False, messages=messages, max_tokens=12).choices[0].message.content


@both_ways
def test_llama_server_gives_several_choices(to_llama, stream):
    choices = chat(to_llama, stream, messages=QUESTION, max_tokens=12, n=2).choices
    assert ["Paris" in choice.message.content for choice in choices] == [True, True]


def test_llama_server_takes_qwen3_8s_efforts(smollm, tmp_path):
    with (
        llama_server(smollm("135M"), template_file("qwen3_8"), tmp_path, "-c", 512, "-t", THREADS) as server,
        proxy_for(server.url, smollm("135M")) as proxy,
    ):
        sizes = {
            effort: proxy.ask("Hi", max_tokens=1, reasoning_effort=effort).usage.prompt_tokens
            for effort in ("high", "xhigh", "medium")
        }
    assert sizes["high"] == sizes["xhigh"] > sizes["medium"]  # at medium, the template adds no instruction


def test_ollamas_names_and_thinking(to_ollama):
    assert chat(to_ollama, False, messages=QUESTION, max_tokens=1).model == "smol:latest"
    with pytest.raises(openai.NotFoundError, match="smol:latest"):
        chat(to_ollama, False, messages=QUESTION, model="claude-sonnet")

    def ask(messages, effort):
        return chat(to_ollama, False, messages=messages, model="thinker", max_tokens=4, reasoning_effort=effort)

    assert ask(QUESTION, "xhigh").choices[0].message.reasoning_content
    assert not hasattr(ask(QUESTION, "none").choices[0].message, "reasoning_content")
    plain, thought = (
        {"role": "assistant", "content": "Paris."} | more for more in ({}, {"reasoning_content": "So " * 40})
    )
    without, within = (ask([*QUESTION, turn, *QUESTION], "none").usage.prompt_tokens for turn in (plain, thought))
    assert within > without + 40


def test_ollama_is_forced_to_call_one_of_several_tools(to_ollama):
    tools = [*TOOLS, {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    (choice,) = chat(to_ollama, True, messages=QUESTION, tools=tools, tool_choice="required", max_tokens=60).choices
    (call,) = choice.message.tool_calls
    assert call.function.name in ("password", "weather") and json.loads(call.function.arguments).keys() == {"city"}


def test_ollama_gets_the_context_that_we_are_given_and_any_name_for_a_named_model(an_ollama, smollm):
    with proxy_for(an_ollama.url, smollm("135M"), max_context=1280, upstream_model="smol") as proxy:
        assert message(proxy, False, messages=QUESTION, max_tokens=1, model="claude-sonnet").model == "smol:latest"
    loaded = {entry["name"]: entry["context_length"] for entry in an_ollama.send("/api/ps")[1]["models"]}
    assert loaded["smol:latest"] == 1280
