"""Routes, listening, and shutting down."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from luce_server import guards, pages
from luce_server.chat_page.routes import add_chat_page
from luce_server.failures import Failure, drop_tracebacks
from luce_server.protocols import embeddings, messages, models, ollama_models, wording
from luce_server.protocols.chat_completions import ChatCompletions
from luce_server.protocols.completions import Completions
from luce_server.protocols.cutoff import CUTOFF, Cutoff
from luce_server.protocols.llama_server import Completion, EitherCompletion, Infill
from luce_server.protocols.ollama import OllamaChat, OllamaGenerate
from luce_server.protocols.protocol import Protocol
from luce_server.protocols.responses import Responses
from luce_server.protocols.transport import count_tokens, generate, pass_on
from luce_server.service import Service
from luce_server.shortening import KEPT_HEADER
from luce_server.unknown_routes import unknown_route
from luce_server.upstream.routes import OWN_PATHS
from pflash.errors import SettingsError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROTOCOLS: tuple[type[Protocol], ...] = (
    *(ChatCompletions, Completions, Responses, messages.Messages),
    *(Completion, EitherCompletion, Infill, OllamaChat, OllamaGenerate),
)
_CLOSING_SECONDS = 0.5
_http_log = logging.getLogger("luce_server.http")
_http_log.disabled = True  # aiohttp quotes the bytes of a request that it cannot parse


def create_app(service: Service) -> web.Application:
    settings = service.settings

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            guards.check_origin(request, settings)
            if request.method == "OPTIONS":
                return web.Response(status=204)
            guards.check_key(request, settings)
            if request.match_info.http_exception:
                raise unknown_route(request)
            return await handler(request)
        except Exception as error:
            failure = Failure.of(error)
            body = _spoken_in(request).error_body(failure)
            drop_tracebacks(error)
            return web.json_response(body, status=failure.status, headers=failure.headers)

    async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
        response.headers.update({"Vary": "Origin", "X-Content-Type-Options": "nosniff"})
        if (origin := http.headers.get("Origin")) and guards.is_allowed(origin, settings):
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": origin,
                    "Access-Control-Allow-Methods": "GET, POST",
                    "Access-Control-Allow-Headers": http.headers.get("Access-Control-Request-Headers", "*"),
                    "Access-Control-Expose-Headers": f"Retry-After, {KEPT_HEADER}",
                }
            )

    app = web.Application(middlewares=[guarded])
    app[CUTOFF] = Cutoff()
    app.on_shutdown.append(app[CUTOFF].cut)
    app.on_response_prepare.append(add_headers)
    if settings.chat_page:
        add_chat_page(app, service)
    else:
        app.router.add_get("/", partial(pages.health, service))
    gets = {
        "/health": pages.health,
        "/v1/models": models.listing,
        "/v1/models/{name:.+}": models.entry,
        "/v1/health": pages.health,
        "/api/tags": ollama_models.tags,
        "/api/ps": ollama_models.running,
        "/api/version": ollama_models.version,
        "/metrics": pages.metrics,
        "/props": pages.properties,
        "/status": pages.status_page,
        "/status/json": pages.status_json,
        "/status/events": pages.status_events,
        "/status/requests/{id}": pages.inspection,
    }
    for path, page in _with_and_without_v1(gets).items():
        app.router.add_get(path, partial(page, service))
    for path, post in _with_and_without_v1(_posts(service)).items():
        app.router.add_post(path, post)
    return app


def _posts(service: Service) -> dict[str, Handler]:
    embedding = {} if service.settings.upstream else embeddings.ROUTES
    return {
        **{protocol.path: partial(generate, service, protocol) for protocol in _PROTOCOLS},
        "/v1/messages/count_tokens": partial(count_tokens, service, messages.Messages),
        "/v1/responses/input_tokens": partial(count_tokens, service, Responses),
        "/tokenize": partial(wording.tokenize, service),
        "/detokenize": partial(wording.detokenize, service),
        "/apply-template": partial(wording.apply_template, service),
        "/api/show": partial(ollama_models.show, service),
        **{path: partial(embeddings.answer, service, route) for path, route in embedding.items()},
        **{path: partial(pass_on, service, route) for path, route in service.target.routes().items()},
    }


def _with_and_without_v1(routes: dict[str, T]) -> dict[str, T]:
    return {path.removeprefix("/v1"): route for path, route in routes.items()} | routes


def _spoken_in(http: web.Request) -> type[Protocol]:
    """Whose form an error takes."""
    if http.path.removeprefix("/v1").startswith("/messages") or "anthropic-version" in http.headers:
        return messages.Messages
    if http.path.startswith("/api/"):
        return OllamaChat
    return Completion if http.path in (Completion.path, EitherCompletion.path, *OWN_PATHS) else ChatCompletions


@asynccontextmanager
async def listening(service: Service) -> AsyncIterator[str]:
    """Serves while the context is open, and yields the base URL."""
    host, port = service.settings.host, service.settings.port
    runner = web.AppRunner(
        create_app(service),
        handler_cancellation=True,
        access_log=None,
        logger=_http_log,
        shutdown_timeout=_CLOSING_SECONDS,
    )
    await runner.setup()
    try:
        await service.start()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SettingsError(f"cannot listen on {host}:{port} (--host, --port): {error.strerror}") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        await service.close()


async def drain(service: Service, impatient: asyncio.Event) -> None:
    """Refuses new requests, and lets those that it has finish."""
    monitor, deadline = service.monitor, time.monotonic() + service.settings.drain_seconds
    service.begin_draining()
    log.info("shutting down; waiting for %d requests", len(monitor.live))
    while monitor.live and time.monotonic() < deadline and not impatient.is_set():
        await asyncio.sleep(0.05)
