"""Routes, and listening."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from luce_server.exchange import UNCOMPRESSED_SUFFIX
from luce_server.failures import describe_failure
from luce_server.openai_chat import chat_completions
from luce_server.service import Service
from pflash.errors import SettingsError

_MAX_BODY_BYTES = 64 << 20
_SHUTDOWN_SECONDS = 2


def create_app(service: Service) -> web.Application:
    started = int(time.time())

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def models(_: web.Request) -> web.Response:
        settings, context = service.settings, service.context
        raw_limits = {settings.model_name: context}
        if settings.enabled:
            raw_limits[settings.model_name] = max(context, settings.max_raw_tokens)
            raw_limits[settings.model_name + UNCOMPRESSED_SUFFIX] = context
        entry = {"object": "model", "created": started, "owned_by": "pflash"}
        entry |= {"context_length": context, "max_context_length": context}
        data = [{"id": name, **entry, "max_raw_tokens": limit} for name, limit in raw_limits.items()]
        return web.json_response({"object": "list", "data": data})

    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_errors_as_json])
    app.router.add_get("/", health)
    app.router.add_get("/health", health)
    app.router.add_get("/v1/models", models)
    app.router.add_post("/v1/chat/completions", partial(chat_completions, service))
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        status, body = describe_failure(error)
        return web.json_response(body, status=status)


@asynccontextmanager
async def listening(service: Service) -> AsyncIterator[str]:
    """Serves while the context is open, and yields the base URL."""
    host, port = service.settings.host, service.settings.port
    runner = web.AppRunner(
        create_app(service), handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SettingsError(f"cannot listen on {host}:{port} (--host, --port): {error.strerror}") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        await service.close()
