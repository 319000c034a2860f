"""A stand-in for another engine, which shows what it was sent and replies as told, and a proxy in this process."""

import inspect
import json
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from luce_server.app import listening
from luce_server.assembly import open_service
from pflash.config.resolve import resolve_settings
from support.scripted import in_background
from support.servers import Endpoint

BODY = web.RequestKey("body")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def stream_of(*deltas, reason="stop", end="", **fields):
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": reason}] * bool(reason)
    return lambda _: web.Response(text=events(*({"choices": [choice]} | fields for choice in choices)) + end)


def call(index=None, call_id=None, **function):
    return {"tool_calls": [{"index": index, "id": call_id, "function": function}]}


def refusal(message, status=400):
    return web.json_response({"error": {"message": message}}, status=status)


YES = stream_of({"content": "Yes."})


@contextmanager
def stand_in(*models):
    """`reply` is given the request, whose BODY is its JSON. `pages` holds what other paths answer, or their status."""
    seen = SimpleNamespace(reply=YES, body=None, bodies=[], headers=None, path=None)
    seen.pages = {"/v1/models": {"data": list(models)}}

    async def answer(request):
        if request.path in seen.pages:
            page = seen.pages[request.path]
            return web.Response(status=page) if isinstance(page, int) else web.json_response(page)
        if request.method == "GET":
            raise web.HTTPNotFound
        request[BODY] = await (request.json() if request.content_type == "application/json" else request.post())
        seen.body, seen.headers, seen.path = request[BODY], request.headers, request.path
        seen.bodies.append(seen.body)
        reply = seen.reply(request)
        return await reply if inspect.isawaitable(reply) else reply

    @asynccontextmanager
    async def serving():
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", answer)
        async with LocalServer(app) as server:
            yield f"http://127.0.0.1:{server.port}"

    with in_background(serving()) as seen.url:
        yield seen


@contextmanager
def proxy_for(url, drafter, model=None, **flags):
    given = {"port": 0, "threads": 1, "upstream": url, "drafter": drafter} | flags
    service = open_service(model and str(model), resolve_settings({name: str(value) for name, value in given.items()}))
    with in_background(listening(service)) as own_url:
        yield Endpoint(own_url)
