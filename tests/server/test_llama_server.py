"""llama-server's own routes, and what all routes share."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import pytest

from pflash.models.model_file import ModelFile
from pflash.replies.stops import LineLimits
from support.gguf_editing import rewrite
from support.llama_cpp import needs_llama_cpp
from support.prompts import conversation
from support.scripted import scripted_server
from support.servers import Endpoint
from support.talks import document

HELLO = conversation("user", "Hello")
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()", "n_predict": 40}
NEW_ROUTES = {
    "/completion": {"prompt": "Hi", "n_predict": 1},
    "/infill": GAP,
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": HELLO},
    "/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/messages": {"messages": HELLO, "max_tokens": 1},
    "/responses": {"input": "Hi", "max_output_tokens": 1},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 1}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 1}},
    "/api/show": {"model": "luce"},
    **dict.fromkeys(("/models", "/api/tags", "/api/ps", "/api/version")),
}


@pytest.fixture(scope="module")
def coder(synthetic, tmp_path_factory):
    """Its last plain tokens have become those for filling in."""
    source = synthetic("tiny-llama")
    vocabulary = ModelFile(source).vocabulary
    tokens, types, first = list(vocabulary.tokens), list(vocabulary.types), vocabulary.roles["bos"] - len(FIM)
    gone = set(tokens[first : first + len(FIM)])
    tokens[first : first + len(FIM)], types[first : first + len(FIM)] = FIM, [3] * len(FIM)
    merges = [merge for merge in vocabulary.merges if gone.isdisjoint({merge.replace(" ", ""), *merge.split()})]
    changed = {"tokens": tokens, "token_type": types, "merges": merges}
    path = tmp_path_factory.mktemp("coder") / "coder.gguf"
    return rewrite(source, path, {f"tokenizer.ggml.{key}": value for key, value in changed.items()})


@pytest.fixture(scope="module")
def shared(coder):
    with scripted_server(coder, max_context=512) as server:
        yield server


@pytest.fixture
def server(shared):
    return shared.says(None)


def post(server, path, **body):
    status, reply = server.send(path, body)
    assert status == 200, reply
    return reply


def streamed(server, path, **body):
    with server.open(path, body | {"stream": True}) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]


def test_a_completion_whole_and_streamed(server):
    body = {"prompt": "Hi", "temperature": 0, "n_predict": 9, "n_probs": 2, "return_tokens": True}
    whole, chunks = post(server, "/completion", **body), streamed(server, "/completion", **body)
    usual = post(server, "/v1/completions", prompt="Hi", temperature=0, max_tokens=9, logprobs=2)["choices"][0]
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == usual["text"]
    assert whole["tokens"] == [token for chunk in chunks for token in chunk["tokens"]]
    assert post(server, "/detokenize", tokens=whole["tokens"])["content"] == whole["content"]
    assert [entry["logprob"] for entry in whole["completion_probabilities"]] == usual["logprobs"]["token_logprobs"]
    assert [chunk["stop"] for chunk in chunks][-2:] == [False, True] and chunks[-1]["timings"]["predicted_n"] == 9


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, ("a\n  b\n c", "eos", "")),
        ({"stop": ["b"]}, ("a\n  ", "word", "b")),
        ({"n_predict": 0}, ("", "limit", "")),
        ({"n_indent": 2}, ("a\n  b\n ", "limit", "")),
        ({"t_max_predict_ms": 1e-6}, ("a\n", "limit", "")),
        ({"n_predict": 10**6}, ("a\n  b\n c", "eos", "")),
    ],
)
def test_how_a_completion_ends(server, fields, wanted):
    reply = post(server.says("a\n  b\n c"), "/completion", prompt="Hi", **fields)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == wanted and not reply["truncated"]


def test_a_line_is_judged_however_it_is_cut_into_tokens():
    for pieces in (["a\n \tb\n c"], list("a\n \tb\n c")):
        limits = LineLimits(2, 0)
        assert "".join(limits.add(piece) for piece in pieces) == "a\n \tb\n " and limits.is_reached


def test_a_prompt_of_tokens_is_served_as_it_is(server):
    letters = [post(server, "/tokenize", content=letter)["tokens"][0] for letter in "aaaa"]
    assert post(server, "/completion", prompt=[*letters, "<|im_end|>"], n_predict=1)["tokens_evaluated"] == 5
    assert server.prompts[-1] == "aaaa|"
    half = post(server, "/tokenize", content="媽", with_pieces=True)["tokens"][0]
    assert half["piece"] == [0xE5] and post(server, "/completion", prompt=[half["id"]], n_predict=1)["prompt"] == "?"


def test_biases_samplers_and_chosen_fields(server):
    def text(**fields):
        return post(server, "/completion", prompt="Hi", **{"n_predict": 4, "seed": 1} | fields)["content"]

    assert text(logit_bias=[["a", 90]]) == text(logit_bias={str(ord("a")): 90}) == "aaaa"
    assert text(logit_bias=[["a", 90], ["b", 80], [ord("a"), False]]) == "bbbb"
    assert text(top_k=1, temperature=9, samplers=["top_p", "temperature"]) == text(temperature=9) != text(top_k=1)
    chosen = post(server, "/completion", prompt="Hi", n_predict=1, response_fields=["timings/predicted_n", "a/b"])
    assert chosen == {"timings/predicted_n": 1}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/completion", {"prompt": ["a", "b"]}, "one prompt"),
        ("/completion", {"prompt": [10**6]}, "none of the model's"),
        ("/completion", {"prompt": [1] * 600}, "over the limit of 512"),
        ("/completion", {"prompt": "a", "samplers": ["min_p", "top_k"]}, "order"),
        ("/completion", {"prompt": "a", "n_probs": 1, "post_sampling_probs": True}, "post_sampling_probs"),
        ("/completion", {"prompt": "a", "logit_bias": [[1]]}, "logit_bias must pair"),
        ("/completion", {"prompt": "a", "dry_multiplier": 1}, "dry_multiplier"),
        ("/infill", GAP | {"input_suffix": "1 " * 600}, "maximum context length"),
        ("/infill", {"input_prefix": ""}, "input_suffix"),
        ("/detokenize", {"tokens": [-1]}, "none of the model's"),
    ],
)
def test_a_refusal_names_its_cause(server, path, body, message):
    status, reply = server.send(path, body)
    assert status == reply["error"]["code"] == 400 and message in reply["error"]["message"]


def test_filling_in(server):
    files = [{"filename": "a.py", "text": "A = '<|file_sep|>'\n"}]
    reply = post(server.says(" = 1<|file_sep|>b.py"), "/infill", **GAP, input_extra=files)
    assert (reply["content"], reply["truncated"]) == (" = 1", False)
    assert server.prompts[-1] == "|myproject\n|a.py\nA = '<|file_sep|>'\n|filename\n|def f():\n  x|\nf()|"
    assert post(server, "/infill", **GAP, input_extra=[{"text": "1 " * 600}, *files])["truncated"]
    assert server.prompts[-1].endswith("1 |a.py\nA = '<|file_sep|>'\n|filename\n|def f():\n  x|\nf()|")
    assert post(server, "/api/generate", prompt="a", suffix="c", stream=False)["response"] == " = 1"
    assert server.prompts[-1] == "|a|c|"


def test_an_applied_template_completes_as_the_chat_does(server):
    prompt = post(server, "/apply-template", messages=HELLO)["prompt"]
    text = post(server, "/completion", prompt=prompt, n_predict=12, temperature=0)["content"]
    assert text == server.ask("Hello").choices[0].message.content


def test_reasoning_is_switched_off_though_the_template_has_no_switch(scripted):
    server = scripted("deepseek_r1_distill").says("Hi.")
    assert post(server, "/apply-template", messages=HELLO)["prompt"].endswith("<think>\n")
    assert server.ask("Hello", extra_body={"think": False}).choices[0].message.content == "Hi."
    assert server.prompts[-1].endswith("<think>\n</think>")


def test_a_long_prompt_is_compressed_alike_through_each_protocol(scripted):
    server, text = scripted(compresses=True, threshold=100, keep_ratio=0.3), document(40) + "\n\nWhich?"
    for path, body in [
        ("/v1/chat/completions", {"messages": conversation("user", text)}),
        ("/api/chat", {"messages": conversation("user", text)}),
        ("/api/generate", {"prompt": text}),
        ("/completion", {"prompt": text}),
    ]:
        with server.open(path, body | {"stream": False, "n_predict": 1}) as response:
            assert float(response.headers.get("X-PFlash-Kept", 1)) < 1, path
    assert len(set(server.prompts[-4:-1])) == 1


def test_openais_client_needs_no_v1(server):
    client = openai.OpenAI(base_url=server.says("Hi.").url, api_key="none", _strict_response_validation=True)
    assert client.chat.completions.create(model="a", messages=HELLO).choices[0].message.content == "Hi."
    assert client.post("/completions", body={"prompt": "Hi"}, cast_to=openai.types.Completion).choices[0].text == "Hi."
    assert client.responses.create(model="a", input="Hi").output_text == "Hi."
    assert [model.id for model in client.models.list()] == ["luce"]


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/v1/v1/chat/completions", 404, "the nearest is POST /v1/chat/completions"),
        ("/api/tag", 404, "the nearest is GET /api/tags"),
        ("/v1/files", 404, "send its data in the message"),
        ("/slots", 404, "GET /status/json"),
        ("/tokenize", 405, "takes POST, not GET"),
    ],
)
def test_a_missing_route_names_the_nearest(server, path, status, message):
    found, reply = server.send(path)
    assert found == status and message in str(reply["error"])


def test_the_new_routes_are_guarded_and_counted(coder):
    with scripted_server(coder, api_key="key") as server:

        def status(path, **headers):
            with server.open(path, NEW_ROUTES.get(path), headers) as response:
                return response.read() and response.status

        key = {"Authorization": "Bearer key"}
        for path in NEW_ROUTES:
            assert [status(path), status(path, Origin="http://a.example", **key), status(path, **key)] == [
                401,
                403,
                200,
            ]
        counted = {entry["route"] for entry in server.send("/status/json", headers=key)[1]["recent"]}
        assert counted == {path for path, body in NEW_ROUTES.items() if body} and status("/v1/health") == 200


@pytest.mark.parametrize(("path", "body"), [("/completion", {"prompt": "Hi"}), ("/api/chat", {"messages": HELLO})])
def test_a_client_that_leaves_stops_its_request(server, path, body):
    server.may_prefill.clear()
    server.open(path, body | {"stream": True}).close()
    status = server.await_status(lambda status: not status["live"])
    server.may_prefill.set()
    assert (status["recent"][0]["route"], status["recent"][0]["status"]) == (path, 499)


@contextmanager
def llama_server(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["llama-server", *map(str, arguments), "--port", str(port), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            theirs = Endpoint(f"http://127.0.0.1:{port}")
            while process.poll() is None:
                with suppress(OSError):
                    if theirs.send("/health")[0] == 200:
                        break
                time.sleep(0.05)
            yield theirs
        finally:
            process.kill()


@needs_llama_cpp
def test_llama_server_answers_alike(server, coder):
    text, greedy = "Hé 媽<|im_end|><think> and\n", {"temperature": 0, "n_predict": 4, "return_tokens": True}
    greedy["logit_bias"] = [[byte, False] for byte in range(128, 256)]  # it fails on a reply that is not UTF-8
    completed = ["prompt", "tokens", "tokens_evaluated", "tokens_predicted", "stop_type", "truncated"]
    cases = [
        ("/tokenize", {"content": text, "with_pieces": True, "add_special": True}, ["tokens"]),
        ("/tokenize", {"content": [text, 5, "a"], "parse_special": False}, ["tokens"]),
        ("/detokenize", post(server, "/tokenize", content=text), ["content"]),
        ("/apply-template", {"messages": conversation("system", "Be brief.", "user", "Hello")}, ["prompt"]),
        ("/completion", greedy | {"prompt": ["Hi", 5, text]}, completed),
        ("/infill", GAP | greedy | {"input_extra": [{"filename": "a.py", "text": "A = 1\n"}]}, completed),
        ("/props", None, ["bos_token", "eos_token", "chat_template", "model_path"]),
    ]
    with llama_server("-m", coder, "-c", 512, "-b", 128) as theirs:
        for path, body, keys in cases:
            ours, wanted = (it.send(path, body)[1] for it in (server, theirs))
            assert "error" not in wanted, wanted
            assert {key: ours[key] for key in keys} == {key: wanted[key] for key in keys}, path
            if keys is completed:
                assert wanted.keys() <= ours.keys() and wanted["timings"].keys() <= ours["timings"].keys()
