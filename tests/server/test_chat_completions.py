"""The real command, through OpenAI's SDK."""

import signal

import numpy as np
import openai
import pytest

from pflash.models.gguf_file import StoredTensor
from support.gguf_editing import rewrite
from support.prompts import conversation, prompt_of
from support.scripted import scripted_server
from support.servers import run_module, running_server
from support.texts import numbered_lines

HELLO = conversation("user", "Hello")
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(synthetic):
    flags = ["--max-ctx", 2000, "--model-name", "tiny", "--default-max-tokens", 30]
    with running_server(synthetic("tiny-qwen35", "q8_0"), *flags) as running:
        yield running


def text_of(reply):
    return reply.choices[0].message.content


@pytest.mark.setting("model_name", "max_context")
def test_health_and_models(server):
    assert server.send("/health") == (200, {"status": "ok"})
    (model,) = server.client.models.list()
    assert (model.id, model.context_length) == ("tiny", 2000)
    assert server.send("/v1/nothing")[0] == 404


def test_a_reply_has_the_sdks_form(server):
    reply = server.ask("Hello", **ENDLESS)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert (reply.model, reply.choices[0].finish_reason) == ("tiny", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_of("user", "Hello")), 12)
    assert reply.usage.timings["ttft_ms"] >= reply.usage.timings["prefill_ms"] > 0


def test_a_stream_carries_the_same_reply(server):
    whole, chunks = server.ask("Hello", max_tokens=40), list(server.ask("Hello", max_tokens=40, stream=True))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == text_of(whole)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_sampling_fields(server):
    greedy = text_of(server.ask("Hello"))
    first, again, other = (text_of(server.ask("Hello", temperature=1, seed=seed)) for seed in (1, 1, -2))
    assert greedy != first == again != other
    assert text_of(server.ask("Hello", temperature=1, top_p=1e-6)) == greedy
    assert text_of(server.ask("Hello", temperature=1, extra_body={"top_k": 1})) == greedy


def test_a_stop_string_ends_the_reply_before_it(server):
    full = text_of(server.ask("Hello"))
    stop = full[10:14]
    for given in (stop, ["never there", stop]):
        reply = server.ask("Hello", stop=given)
        assert (text_of(reply), reply.choices[0].finish_reason) == (full.partition(stop)[0], "stop")


@pytest.mark.setting("default_max_tokens")
def test_reply_limits(server):
    assert server.ask("Hello", max_tokens=None, **ENDLESS).usage.completion_tokens == 30
    assert server.ask("Hello", max_tokens=None, max_completion_tokens=45, **ENDLESS).usage.completion_tokens == 45
    assert server.ask("1" * 1980, max_tokens=-1, **ENDLESS).usage.total_tokens == 2000


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context(server, stream):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 2000 tokens.*2514 in the messages"
    ) as raised:
        server.ask("1" * 2500, stream=stream)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{not json", "not valid JSON in UTF-8: key must be a string at line 1 column 2"),
        (b"\xff\xfe", "not valid JSON in UTF-8"),
        (b"[" * 100000, "more than 200 levels"),
        ([], "should be an object"),
        ({}, "messages: Field required"),
        ({"messages": []}, "at least one message"),
        ({"messages": ["hi"]}, "messages[0] must be an object"),
        ({"messages": conversation("robot", "hi")}, "messages[0].role"),
        ({"messages": conversation("user", 5)}, "messages[0].content"),
        ({"messages": conversation("user", [{"type": "image_url"}])}, "only text is supported"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": HELLO, "tools": ["read"]}, "tools.0"),
        ({"messages": HELLO, "temperature": -1}, "temperature"),
        ({"messages": HELLO, "top_p": 2}, "top_p"),
        ({"messages": HELLO, "max_tokens": "many"}, "max_tokens"),
        ({"messages": HELLO, "max_tokens": 2.5}, "max_tokens"),
        ({"messages": HELLO, "stop": [1]}, "stop.0"),
        ({"messages": HELLO, "n": 2}, "n is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_told_why(server, body, message):
    status, reply = server.send("/v1/chat/completions", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert message in reply["error"]["message"]


def test_a_whole_number_may_be_written_as_a_float(server):
    body = {"messages": HELLO, "max_tokens": 3.0, "options": {"top_k": 40.0}, "ignore_eos": True}
    assert server.send("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 3


def test_a_client_that_leaves_frees_the_server(synthetic):
    with running_server(synthetic("tiny-llama")) as server:
        with server.ask("Hello", max_tokens=30000, stream=True, **ENDLESS) as stream:
            next(stream)
            assert server.send("/health")[0] == 200
        assert server.ask("Hello").usage.completion_tokens > 0
        assert "its request was stopped" in server.log.read_text()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


@pytest.mark.setting("chat_template_file")
def test_another_template_its_options_and_the_files_sampling(synthetic, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content * repeats }}")
    model = rewrite(synthetic("tiny-llama"), tmp_path / "top1.gguf", {"general.sampling.top_k": 1})
    with running_server(model, "--chat-template-file", tmp_path / "own.jinja") as server:
        options = {"extra_body": {"chat_template_kwargs": {"repeats": 5}}}
        assert server.ask("!1", **options).usage.prompt_tokens == 10
        assert text_of(server.ask("!1", temperature=None, **options)) == text_of(server.ask("!1", **options))


def test_without_any_guidance_only_likely_tokens_are_drawn(synthetic):
    with scripted_server(synthetic("tiny-llama")) as server:

        def text(**fields):
            return text_of(server.ask("Hello.", seed=1, max_tokens=24, logit_bias={}, **fields))

        as_llama_server = text(temperature=0.8, top_p=0.95, extra_body={"top_k": 40, "min_p": 0.05})
        assert text(temperature=None) == as_llama_server != text(temperature=0.8)


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_compression_is_reported(request, synthetic, device_name):
    if device_name != "cpu":
        request.getfixturevalue("gpu")
    flags = [
        "--pflash",
        "on",
        "--prefill-drafter",
        synthetic("tiny-qwen35", "q8_0"),
        "--pflash-profile",
        "builtin",
        "--prefill-threshold",
        1000,
        "--target-device",
        device_name,
    ]
    with running_server(synthetic("tiny-qwen3"), *flags) as server:
        short, long = server.ask("Hello").usage, server.ask(numbered_lines(400)).usage
        assert "pflash" not in short.timings
        assert long.prompt_tokens == len(prompt_of("user", numbered_lines(400)))
        assert (
            long.timings["pflash"]["compressed_tokens"]
            == long.timings["effective_prompt_tokens"]
            < long.prompt_tokens / 2
        )
        assert ("parking the target" in server.log.read_text()) == (device_name != "cpu")


@pytest.mark.parametrize("fail_closed", ["0", "1"])
@pytest.mark.setting("fail_closed")
def test_a_failing_drafter(synthetic, tmp_path, fail_closed):
    nan = {"blk.0.attn_norm.weight": StoredTensor.from_floats(np.full(256, np.nan))}
    drafter = rewrite(synthetic("tiny-llama"), tmp_path / "nan.gguf", tensors=nan)
    flags = ["--pflash", "on", "--prefill-drafter", drafter, "--prefill-threshold", 1000]
    with running_server(synthetic("tiny-llama"), *flags, environment={"PFLASH_FAIL_CLOSED": fail_closed}) as server:
        status, reply = server.send(
            "/v1/chat/completions", {"messages": conversation("user", numbered_lines(150)), "max_tokens": 1}
        )
        if fail_closed == "1":
            assert (status, reply["error"]["code"]) == (500, "nonfinite_scores")
        else:
            assert reply["usage"]["timings"]["effective_prompt_tokens"] == reply["usage"]["prompt_tokens"]
            assert reply["usage"]["timings"]["pflash"]["pflash_fallback"]["reason"] == "nonfinite_scores"
        assert server.ask("Hello").usage.completion_tokens > 0


@pytest.mark.setting("port")
def test_startup_errors_are_one_line(server, synthetic, tmp_path):
    model, taken_port = synthetic("tiny-qwen35", "q8_0"), server.url.rpartition(":")[2]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "PFLASH_CACHE_DIR": str(tmp_path)}
    for arguments, message in [
        (["absent.gguf"], "absent.gguf: model file not found"),
        (["absent.gguf", "--chunk", "0"], "--chunk must be"),
        ([model, "--port", taken_port], f"cannot listen on 127.0.0.1:{taken_port}"),
        ([model, "--pflash", "on"], "name another with --prefill-drafter"),
    ]:
        result = run_module("luce_server", *arguments, environment=offline)
        assert result.returncode == 1
        assert message in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr
