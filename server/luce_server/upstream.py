"""Has another server generate the reply. It gets shortened messages, and applies its own template and tool parser."""

import asyncio
import logging
import re
import sys
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from luce_server.exchange import Accepted, Event, Request, Stopwatch
from luce_server.failures import OVERFLOW, Failure
from luce_server.monitor import Activity
from luce_server.target import Answer, room_in
from luce_server.upstream_forms import UpstreamReply, request_body
from pflash.compression.pipeline import Prepared
from pflash.compression.views.room import Room
from pflash.config.settings import Settings
from pflash.errors import ContextOverflowError
from pflash.models.tokenizer import Tokens, shared_length
from pflash.prompt.chat import Chat, parse_json

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=30)
_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=5)
_REMEMBERED_PROMPTS = 32
_LONGEST_LINE = 16 << 20
_OVERFLOW_WORDS = re.compile(
    r"context (length|size|window)|context_length|maximum model length|prompt is too long", re.I
)
_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, asyncio.TimeoutError)


class Upstream:
    def __init__(self, base: str, settings: Settings) -> None:
        self._base, self._settings = base, settings
        self._key = settings.upstream_key.get_secret_value() if settings.upstream_key else None
        self._session: aiohttp.ClientSession | None = None
        self._contexts: dict[str, int | None] = {}  # by the models that it lists
        self._is_known = False
        self._forwarded: deque[Tokens] = deque(maxlen=_REMEMBERED_PROMPTS)
        self.description = f"forwarding to {base}"

    @property
    def context(self) -> int:
        """If nobody says, the upstream refuses what is too long."""
        return self._settings.max_context or self._listed_context or self._settings.max_raw_tokens

    def restorable(self, tokens: Tokens) -> int:
        """We take it that the upstream has cached what it was last sent."""
        return max((shared_length(earlier, tokens) for earlier in tuple(self._forwarded)), default=0)

    def chat_of(self, request: Request) -> Chat:
        """Template variables are meant for the upstream's template, not for the one that we count with."""
        return replace(request.chat, template_options={})

    def room_for(self, request: Request) -> Room:
        """Without compression our count is an estimate, and nothing depends on it."""
        return room_in(self.context, request) if request.compress else Room(sys.maxsize, None)

    def facts(self) -> dict[str, Any]:
        return {}

    def forget(self) -> None:
        self._forwarded.clear()

    async def accept(self, request: Request) -> Answer:
        await self.start()
        return partial(self._answer, request)

    async def start(self) -> None:
        """Asks for its models until it has answered once."""
        if self._is_known:
            return
        try:
            async with self._open("GET", "/models", timeout=_LISTING_TIMEOUT) as response:
                self._is_known = response.status < 500
                entries = parse_json(await response.read())["data"]
            self._contexts = {str(entry["id"]): _context_of(entry) for entry in entries}
        except _NETWORK_ERRORS:
            log.warning("%s does not answer; each request will try again", self._base)
        except (ValueError, LookupError, TypeError, AttributeError):
            log.warning("%s/models did not list any models", self._base)
        if self._is_known and not (self._settings.max_context or self._listed_context):
            log.warning("the upstream does not state its context; give --max-ctx, or prompts are not made to fit it")

    async def _answer(self, request: Request, prepared: Prepared, activity: Activity) -> AsyncGenerator[Event, None]:
        activity.enter("prefill")
        room = self.context - len(prepared.served.prompt)
        body = request_body(request, prepared.served.chat, self._model(request.model), room, self._settings)
        reply = UpstreamReply(request, prepared, Stopwatch(request.received))
        path = "/completions" if request.verbatim else "/chat/completions"
        try:
            async with self._open("POST", path, json=body) as response:
                if response.status != 200:
                    raise self._failure(response.status, await response.read(), response.headers.get("Retry-After"))
                is_accepted = False
                async for line in response.content:
                    name, _, data = line.strip().partition(b":")
                    if name not in (b"data", b"error") or data.strip() == b"[DONE]":
                        continue
                    if name == b"error" or (chunk := parse_json(data)).get("error"):
                        raise self._failure(None, data)
                    if not is_accepted:  # not before: some servers refuse a request only inside the stream
                        is_accepted = True
                        self._forwarded.append(prepared.served.prompt.tokens)
                        yield Accepted(prepared.raw_tokens)
                    for event in reply.add(chunk):
                        yield event
            for event in reply.finish():
                yield event
        except _NETWORK_ERRORS as error:
            status = 504 if isinstance(error, asyncio.TimeoutError) else 502
            raise Failure(
                status, f"the connection to the upstream failed: {type(error).__name__}", "upstream_failed"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(
                502, "the upstream's reply is cut short, or is not a stream of completions", "upstream_failed"
            ) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @property
    def _listed_context(self) -> int | None:
        return self._contexts.get(self._model(None) or "") or next(iter(self._contexts.values()), None)

    def _model(self, asked: str | None) -> str | None:
        return self._settings.upstream_model or (
            asked if asked in self._contexts else next(iter(self._contexts), asked)
        )

    def _open(self, method: str, path: str, **options: Any) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=True),  # a kept connection may be stale
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=_TIMEOUT,
                read_bufsize=_LONGEST_LINE // 2,
            )
        return self._session.request(method, self._base + path, allow_redirects=False, **options)

    def _failure(self, status: int | None, data: bytes, retry_after: str | None = None) -> Failure:
        """Without a status, the error stood in the stream."""
        try:
            body = parse_json(data)
        except ValueError:
            body = data.decode(errors="replace")
        error = body.get("error", body) if isinstance(body, dict) else body
        fields = error if isinstance(error, dict) else {"message": error}
        status = status or (fields["code"] if type(fields.get("code")) is int else 502)
        message = f"the upstream answered {status}: {fields.get('message') or fields.get('detail') or ''}"
        message = (message.replace(self._key, "(hidden)") if self._key else message)[:2000]
        headers = {"Retry-After": retry_after} if retry_after else {}
        failure = Failure(status if 400 <= status < 600 else 502, message, "upstream_error", headers)
        if status in (400, 413) and _OVERFLOW_WORDS.search(f"{message} {fields.get('code')}"):
            message = f"This model's maximum context length was exceeded; {message}"
            return replace(failure, message=message, code=OVERFLOW, overflow=ContextOverflowError(message))
        return failure


def _context_of(entry: dict[str, Any]) -> int | None:
    """As vLLM and SGLang, pflash, and llama-server state it."""
    stated = (entry.get("max_model_len"), entry.get("context_length"), (entry.get("meta") or {}).get("n_ctx"))
    return next((value for value in stated if type(value) is int and value > 0), None)
