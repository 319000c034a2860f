"""llama-server's routes between text, tokens and prompts. They run no model."""

import json
from collections.abc import Callable

from aiohttp import web

from luce_server.protocols.bodies import read_body
from luce_server.protocols.chat_completions import ChatCompletions
from luce_server.protocols.fields import Fields, Items, validated
from luce_server.protocols.llama_server_body import tokens_of
from luce_server.protocols.protocol import Json
from luce_server.protocols.transport import admitted, read_request
from luce_server.service import Service
from pflash.models.tokenizer import Bounds


class _Options(Fields):
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Tokens(Fields):
    tokens: Items[int] = []  # noqa: RUF012


async def tokenize(service: Service, http: web.Request) -> web.Response:
    def work(body: Json, bounds: Bounds) -> Json:
        content = body.pop("content", "")  # a list of tokens is not one of content blocks
        fields, renderer = validated(_Options, body), service.renderer
        parts = content if isinstance(content, list) else [content]
        opens = fields.add_special and parts and isinstance(parts[0], str)
        tokens = tokens_of([renderer.template.opening] if opens else [], "content", renderer, bounds)
        tokens += tokens_of(parts, "content", renderer, bounds, fields.parse_special)
        if not fields.with_pieces:
            return {"tokens": tokens}
        pieces = {token: {"id": token, "piece": _piece(renderer.tokenizer.spelling(token))} for token in set(tokens)}
        return {"tokens": [pieces[token] for token in tokens]}

    return await _answered(service, http, work)


async def detokenize(service: Service, http: web.Request) -> web.Response:
    def work(body: Json, bounds: Bounds) -> Json:
        tokens = tokens_of(validated(_Tokens, body).tokens, "tokens", service.renderer, bounds)
        return {"content": b"".join(map(service.renderer.tokenizer.spelling, tokens)).decode(errors="replace")}

    return await _answered(service, http, work)


async def apply_template(service: Service, http: web.Request) -> web.Response:
    """Without the token that opens every prompt, which /completion adds."""
    with admitted(service, "req_", http) as activity:
        request = (await read_request(service, ChatCompletions, http, activity)).request
        prompt = await service.prompt_of(request)
        activity.status, activity.tokens = 200, {"prompt": len(prompt)}
        text = prompt.rendering.text.decode().removeprefix(service.renderer.template.opening)
        shown = request.chat.readable(text, service.images.marker) if service.images else text
        return web.json_response({"prompt": shown})


async def _answered(service: Service, http: web.Request, work: Callable[[Json, Bounds], Json]) -> web.Response:
    with admitted(service, "req_", http) as activity:
        body = await read_body(http, dict)
        text = await service.in_a_thread(lambda stop: json.dumps(work(body, Bounds(service.most_tokens, stop))))
        activity.status = 200
        return web.json_response(text=text)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
