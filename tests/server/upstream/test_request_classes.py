"""Our bodies, checked by vLLM's and SGLang's own request classes. `make test-long` installs those."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.prompts import conversation
from support.scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, WEATHER
from support.upstreams import IMAGE, call

pytestmark = pytest.mark.long

WHEELS = Path(__file__).parents[3] / "build/engines/requests"
HELLO = conversation("user", "Hello")
CALLED = {"role": "assistant", "reasoning_content": "Hm."} | call(0, "a", name="weather", arguments="{}")
LOOP = [*HELLO, CALLED, {"role": "tool", "tool_call_id": "a", "content": [IMAGE]}]
SAMPLING = {"top_k": 0, "min_p": 0.1, "seed": 2**64 - 1, "repetition_penalty": 1.1, "logit_bias": {"5": 2}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
REQUESTS = {
    "sampling": (CHAT, {"messages": HELLO, "stop": "x"} | SAMPLING),
    "greedy": (CHAT, {"messages": HELLO, "top_p": 0}),
    "loop": (CHAT, {"messages": LOOP, "tools": CHAT_TOOLS, "tool_choice": CHAT_TOOLS[0], "stream": True}),
    "format": (CHAT, {"messages": conversation("user", [IMAGE]), "response_format": FORMAT}),
    "choices": (CHAT, {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, "stream_options": {}}),
    "off": (CHAT, {"messages": HELLO, "reasoning_effort": "none"}),
    "budget": (MESSAGES, {"messages": HELLO, "tools": MESSAGES_TOOLS, "thinking": {"budget_tokens": 1500}}),
    "effort": (MESSAGES, {"messages": HELLO, "max_tokens": 32000, "output_config": {"effort": "max"}}),
    "continued": (MESSAGES, {"messages": HELLO + conversation("assistant", "Well")}),
    "responses": ("/v1/responses", {"input": "Hello", "tools": RESPONSES_TOOLS, "reasoning": {"effort": "xhigh"}}),
    "completion": ("/v1/completions", {"prompt": "Once", "logprobs": 2} | SAMPLING),
}
# Each defines read(body), which raises if the engine would refuse it, and otherwise says how it understood it.
READERS = {
    "vllm": """
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

def read(body):
    request = (CompletionRequest if "prompt" in body else ChatCompletionRequest).model_validate(body)
    sampling = request.to_sampling_params(request.max_tokens or 9, {})
    thoughts = [message["reasoning"] for message in getattr(request, "messages", ()) if "reasoning" in message]
    return {"limit": request.max_tokens, "budget": sampling.thinking_token_budget, "thoughts": thoughts}
""",
    "sglang": """
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.sampling.sampling_params import SamplingParams

def read(body):
    request = (CompletionRequest if "prompt" in body else ChatCompletionRequest).model_validate(body)
    if "prompt" in body:
        SamplingParams(top_k=request.top_k, top_p=request.top_p, sampling_seed=request.seed).verify(1000)
        return {"limit": request.max_tokens}
    sampling = SamplingParams(**request.to_sampling_params(request.stop or [], {}))
    sampling.verify(1000)
    thoughts = [text for message in request.messages if (text := getattr(message, "reasoning_content", None))]
    return {"budget": (sampling.custom_params or {}).get("thinking_budget"), "thoughts": thoughts}
""",
}
EACH = """
import json, sys
print(json.dumps({name: read(body) for name, body in json.load(sys.stdin).items()}))
"""


@pytest.mark.parametrize("engine", READERS)
def test_the_engine_takes_each_body_and_reads_it_as_meant(pair, engine, tmp_path):
    if not (WHEELS / engine).is_dir():
        pytest.skip(f"needs {engine}'s wheel, which `make test-long` installs on Linux")
    (proxy, upstream), bodies = pair(engine), {}
    for name, (path, body) in REQUESTS.items():
        upstream.body = None
        proxy.open(path, body).read()
        bodies[name] = upstream.body
    result = subprocess.run(
        [sys.executable, "-c", READERS[engine] + EACH],
        input=json.dumps(bodies),
        env=os.environ | {"PYTHONPATH": str(WHEELS), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    read = json.loads(result.stdout.splitlines()[-1])
    assert (read["budget"]["budget"], read["loop"]["thoughts"]) == (1500, ["Hm."])
    assert read["completion"]["limit"] > 3900
