"""Where engines differ: the names of models, efforts, budgets and limits."""

import json

import openai
import pytest
from aiohttp import web

from pflash.errors import RequestError
from support.prompts import conversation, real_template, renderer, template_file
from support.scripted import CHAT_TOOLS
from support.talks import document
from support.upstreams import BODY, IMAGE, PIXEL, YES, proxy_for, refusal, stand_in, stream_of

HELLO = conversation("user", "Hello")
THOUGHT = [*HELLO, {"role": "assistant", "content": "Hi.", "reasoning": "Hm."}, *HELLO]


def chat(proxy, model, messages=HELLO, **fields):
    return proxy.send("/v1/chat/completions", {"model": model, "messages": messages} | fields)


def as_qwen3_8(request):
    """vLLM hands the effort to the template, and reports its refusal."""
    body = request[BODY]
    options = body.get("chat_template_kwargs", {}) | {name: body[name] for name in ["reasoning_effort"] if name in body}
    try:
        renderer(real_template("qwen3_8_v2")).template._run(body["messages"], None, options)
    except RequestError as error:
        return refusal(str(error))
    return YES(request)


@pytest.mark.parametrize("knows_template", [True, False])
def test_every_effort_becomes_the_nearest_that_qwen3_8_takes(pair, knows_template):
    proxy, upstream = pair("vllm", **{"chat_template_file": template_file("qwen3_8_v2")} if knows_template else {})
    upstream.reply = as_qwen3_8
    nearest = {"high": "xhigh", "xhigh": "xhigh", "max": "xhigh", "medium": "medium", "minimal": "low", "none": "none"}
    for retries in (0 if knows_template else 3, 0):
        upstream.bodies.clear()
        for asked, sent in nearest.items():
            proxy.ask("Hello", reasoning_effort=asked)
            assert upstream.body["reasoning_effort"] == sent
            assert upstream.body["chat_template_kwargs"].get("reasoning_effort", "none") == sent
        assert len(upstream.bodies) == len(nearest) + retries


def test_a_refusal_that_no_effort_mends_teaches_the_proxy_nothing(pair):
    proxy, upstream = pair("vllm")
    upstream.reply = lambda _: refusal("this effort is too much for today")
    assert chat(proxy, "big", reasoning_effort="low")[0] == 400
    upstream.reply = YES
    assert chat(proxy, "big", reasoning_effort="low")[0] == 200 and upstream.body["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("vllm", {"thinking_token_budget": 1500}),
        ("llamacpp", {"thinking_budget_tokens": 1500}),
        ("sglang", {"custom_params": {"thinking_budget": 1500}}),
        ("other", {"thinking_token_budget": 1500, "thinking_budget_tokens": 1500}),
    ],
)
def test_each_engine_gets_the_budget_under_its_own_name(pair, engine, fields):
    proxy, upstream = pair(engine)
    thinking = {"type": "enabled", "budget_tokens": 1500}
    proxy.anthropic.messages.create(model="big", max_tokens=2000, messages=HELLO, thinking=thinking)
    assert {name: value for name, value in upstream.body.items() if "1500" in str(value)} == fields


def test_a_budget_that_vllm_cannot_enforce_is_no_reason_to_fail(pair):
    proxy, upstream = pair("vllm", model_name="another")
    unset = "thinking_token_budget is set but reasoning_config is not configured."
    upstream.reply = lambda request: refusal(unset) if "thinking_token_budget" in request[BODY] else YES(request)
    assert [chat(proxy, "big", thinking={"budget_tokens": 9})[0] for _ in range(2)] == [200, 200]
    assert len(upstream.bodies) == 3


def test_sampling_and_limits_that_sglang_and_vllm_would_misread(pair):
    proxy, upstream = pair("sglang")
    chat(proxy, "big", top_k=0)
    assert upstream.body["top_k"] == -1 and "max_tokens" not in upstream.body
    chat(proxy, "big", top_p=0)
    assert (upstream.body["top_k"], upstream.body["top_p"]) == (1, 1)
    proxy.send("/v1/completions", {"prompt": "Once"})
    assert 3990 < upstream.body["max_tokens"] < 4000


def test_the_limit_that_we_give_a_completion_gives_way_to_the_upstreams_count(pair):
    proxy, upstream = pair("vllm")
    over = "This model's maximum context length is 4000 tokens."
    upstream.reply = lambda request: refusal(over) if request[BODY]["max_tokens"] > 3900 else YES(request)
    assert proxy.send("/v1/completions", {"prompt": "Once"})[0] == 200
    assert upstream.body["max_tokens"] > 1900 and upstream.body["prompt"] == "Once"


def test_a_list_of_models_that_fails_later_costs_no_request(drafter, monkeypatch):
    monkeypatch.setattr("luce_server.upstream.catalog._FRESH_SECONDS", 0)
    models = {"id": "base", "max_model_len": 5000}, {"id": "adapter", "parent": "base", "meta": "odd"}
    with stand_in(*models) as upstream, proxy_for(upstream.url, drafter) as proxy:
        upstream.pages["/v1/models"] = 503
        assert (chat(proxy, "adapter")[0], chat(proxy, "other")[0]) == (200, 404)
        assert {model.context_length for model in proxy.client.models.list()} == {5000}


def test_a_name_that_is_not_listed_never_picks_one_of_several_models(drafter):
    models = {"id": "first", "max_model_len": 9000}, {"id": "second", "max_model_len": 1000, "aliases": ["two"]}
    with stand_in(*models) as upstream, proxy_for(upstream.url, drafter) as proxy:
        assert [model.id for model in proxy.client.models.list()] == ["first", "first:full", "second", "second:full"]
        assert [model.context_length for model in proxy.client.models.list()] == [9000, 9000, 1000, 1000]
        for name in ("third", "luce", None):
            status, reply = chat(proxy, name)
            assert status == 404 and "first, second" in reply["error"]["message"] and not upstream.bodies
            assert "--prefill-upstream-model" in reply["error"]["message"]
        for name in ("second", "two", "second:full"):
            assert chat(proxy, name)[1]["model"] == upstream.body["model"] == "second"
        assert chat(proxy, "second", conversation("system", document(150), "user", "Hi"))[0] == 400
        assert chat(proxy, "first", conversation("system", document(150), "user", "Hi"))[0] == 200
        upstream.pages["/v1/models"]["data"].append({"id": "third"})
        assert chat(proxy, "third")[1]["model"] == "third"


def test_the_reply_names_the_model_that_answered(pair):
    proxy, upstream = pair()
    assert proxy.anthropic.messages.create(model="claude-x", max_tokens=9, messages=HELLO).model == "big"
    assert chat(proxy, "luce")[1]["model"] == "luce"
    upstream.reply = stream_of({"content": "Yes."}, model="swapped")
    assert {chunk.model for chunk in proxy.ask("Hello", stream=True)} == {"swapped"}


def test_another_pflash_has_one_model_under_its_two_names(drafter):
    with stand_in({"id": "luce"}, {"id": "luce:full"}) as upstream, proxy_for(upstream.url, drafter) as proxy:
        assert chat(proxy, None)[0] == 200 and upstream.body["model"] == "luce"


def test_an_upstream_without_a_list_is_sent_the_clients_name(drafter):
    with stand_in() as upstream:
        upstream.pages.clear()
        with proxy_for(upstream.url, drafter) as proxy:
            assert chat(proxy, "mine")[0] == 200 and upstream.body["model"] == "mine"


def test_a_prompt_that_the_upstream_counts_as_longer_is_made_to_fit(pair):
    proxy, upstream = pair(threshold=100_000)

    def strict(request):
        is_long = len(json.dumps(request[BODY]["messages"])) > len(prompt) * 0.6
        return refusal("the request exceeds the available context size") if is_long else YES(request)

    upstream.reply, prompt = strict, document(100) + "\n\nWhich?"
    assert proxy.ask(prompt).choices[0].message.content == "Yes."
    assert upstream.bodies[0]["messages"][0]["content"] == prompt and len(upstream.bodies) <= 4
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        proxy.ask(prompt, extra_body={"pflash": False})


OLLAMA_MODEL = {"id": "qwen:latest", "owned_by": "library"}


def test_ollama_behind_a_gateway_that_has_only_openais_routes(drafter):
    with stand_in(OLLAMA_MODEL) as upstream, proxy_for(upstream.url, drafter) as proxy:
        assert chat(proxy, "llama")[0] == 404
        assert chat(proxy, "qwen", THOUGHT, thinking={"type": "disabled"})[0] == 200
        assert (upstream.body["model"], upstream.body["reasoning_effort"]) == ("qwen:latest", "none")
        assert upstream.body["messages"][1]["reasoning"] == "Hm."

        plain = '"qwen" does not support thinking'
        upstream.reply = lambda request: refusal(plain) if "reasoning_effort" in request[BODY] else YES(request)
        assert chat(proxy, "qwen", reasoning_effort="high")[0] == 200

        assert proxy.client.models.list().data[0].context_length == 4096
        upstream.reply = stream_of({"content": "Yes."}, usage={"prompt_tokens": 30})
        status, reply = chat(proxy, "qwen", conversation("user", document(30), "assistant", "So?", "user", "Well?"))
        assert status == 502 and "--max-ctx" in reply["error"]["message"]


def test_ollama_is_asked_through_its_own_routes_never_to_cut(drafter):
    def reply(_):
        said = {"thinking": "Hm.", "tool_calls": [{"function": {"name": "weather", "arguments": {"days": 1}}}]}
        lines = [{"message": said}, {"message": {}, "done": True, "done_reason": "stop", "eval_count": 5}]
        return web.Response(text="\n".join(map(json.dumps, lines)), content_type="application/x-ndjson")

    with stand_in(OLLAMA_MODEL) as upstream:
        upstream.reply = reply
        upstream.pages |= {
            "/api/version": {"version": "0.24.0"},
            "/api/show": {"capabilities": ["thinking", "vision"]},
            "/api/generate": {},
            "/api/ps": {"models": [{"name": "qwen:latest", "context_length": 8192}]},
        }
        with proxy_for(upstream.url, drafter) as proxy:
            assert proxy.client.models.list().data[0].context_length == 8192
            messages = [*THOUGHT[:2], *conversation("user", [IMAGE])]
            said = chat(proxy, "qwen", messages, tools=CHAT_TOOLS, reasoning_effort="xhigh", top_k=5)[1]["choices"][0]
            assert (said["finish_reason"], said["message"]["reasoning_content"]) == ("tool_calls", "Hm.")
            assert said["message"]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"days": 1}'}
            sent = upstream.body
            assert (upstream.path, sent["truncate"], sent["shift"], sent["think"]) == ("/api/chat", False, False, "max")
            assert (sent["messages"][1]["thinking"], sent["messages"][2]["images"]) == ("Hm.", [PIXEL])
            assert (sent["options"], sent["tools"]) == ({"top_k": 5}, CHAT_TOOLS)
            chat(proxy, "qwen", chat_template_kwargs={"enable_thinking": False}, tools=CHAT_TOOLS, tool_choice="none")
            assert upstream.body["think"] is False and "tools" not in upstream.body
            for fields in ({"n": 2}, {"logit_bias": {"1": 5}}, {"min_tokens": 3}):
                assert "not supported by Ollama" in chat(proxy, "qwen", **fields)[1]["error"]["message"]
