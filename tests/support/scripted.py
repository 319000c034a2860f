"""The real server in this process, with a model whose logits follow a script."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

from luce_server.app import listening
from luce_server.assembly import open_service
from pflash.config.resolve import resolve_settings
from support.decoding import guide
from support.servers import Endpoint

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "description": "The forecast for a city."}
CHAT_TOOLS = [{"type": "function", "function": TOOL | {"parameters": WEATHER}}]
RESPONSES_TOOLS = [TOOL | {"type": "function", "parameters": WEATHER, "strict": False}]
MESSAGES_TOOLS = [TOOL | {"input_schema": WEATHER}]


def xml_call(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def gemma_call(name, /, **arguments):
    def shown(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{shown(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(shown, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return f"<|tool_call>call:{name}{shown(arguments)}<tool_call|>"


@contextmanager
def in_background(context):
    """Holds an asynchronous context open on a thread of its own."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(context), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Scripted(Endpoint):
    """Off its script, or where the script's token is forbidden, the model goes by its random weights."""

    def __init__(self, service):
        self.service, self.script, self.prompts = service, None, []
        self.may_prefill = threading.Event()
        self.may_prefill.set()
        engine = service.target.engine
        self._prefill, self._decode = engine.prefill, engine.decode
        engine.prefill, engine.decode = self._held_prefill, self._scripted_decode

    def says(self, script):
        self.script = script
        return self

    def _held_prefill(self, tokens, *rest):
        names = self.service.renderer.tokenizer
        spelled = (b"#" if token < 0 else names.token_bytes(token) or b"|" for token in tokens)
        self.prompts.append(b"".join(spelled).decode(errors="replace"))
        self.may_prefill.wait()
        return self._prefill(tokens, *rest)

    def _scripted_decode(self, prefilled, sampling, limit, cancellation, given, watch):
        if isinstance(self.script, Exception):
            raise self.script
        renderer = self.service.renderer
        ending = renderer.tokenizer.vocabulary.text_of("eos")
        wanted = [] if self.script is None else renderer.as_written(self.script + ending).tokens.tolist()
        closing = renderer.tokenizer.reserved.get(renderer.template.dialect.thinking_tags.closing)

        bias = dict(sampling.logit_bias)

        def allowed(size):
            bias.clear()
            bias.update(dict(sampling.logit_bias) | dict.fromkeys(wanted[:1], 1000))
            return given.allowed(size)

        def accepted(token):
            del wanted[: wanted.index(closing) + 1 if token == closing and closing in wanted else 1]
            return given.accept(token)

        scripted = replace(sampling, logit_bias=bias)
        yield from self._decode(prefilled, scripted, limit, cancellation, guide(allowed, accepted), watch)


@contextmanager
def scripted_server(model, compresses=False, **flags):
    """If it compresses, the model is its own drafter."""
    given = {"port": 0, "threads": 1, "max_context": 8192} | flags
    settings = resolve_settings(
        {field: str(value) for field, value in given.items()}, drafter=str(model) if compresses else None
    )
    with serving(str(model), settings) as server:
        yield server


@contextmanager
def serving(model, settings):
    server = Scripted(open_service(model, settings))
    with in_background(listening(server.service)) as server.url:
        try:
            yield server
        finally:
            server.may_prefill.set()
