"""HTTP to the upstream: its replies as JSON objects, and whatever goes wrong as a Failure."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import aiohttp
import httpx2
from aiohttp.http_exceptions import HttpProcessingError

from luce_server.failures import OVERFLOW, Failure
from pflash.errors import ContextOverflowError
from pflash.prompt.chat import parse_json

Json = dict[str, Any]

UNREACHED = "upstream_failed"
WRONG_FORM = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises

_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=30)
_QUESTION_TIMEOUT = aiohttp.ClientTimeout(total=5)
_LONGEST_EVENT = 16 << 20
_OVERFLOW_WORDS = re.compile(
    r"context (length|size|window)|context_length|maximum (model|allowed) length|prompt is too long", re.I
)


def broken(problem: str) -> Failure:
    return Failure(502, f"the upstream's reply {problem}", UNREACHED)


class Connection:
    def __init__(self, base: str, key: str | None) -> None:
        self.base, self.root, self._key = base, base.removesuffix("/v1"), key
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def open(self, method: str, url: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Only a reply with status 200."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=True),  # a kept connection may be stale
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=_TIMEOUT,
                read_bufsize=_LONGEST_EVENT // 2,
            )
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if response.status != 200:
                    raise self._failure(response.status, await response.read(), response.headers.get("Retry-After"))
                yield response
        except (aiohttp.ClientError, HttpProcessingError, httpx2.SSEError, asyncio.TimeoutError) as error:
            status = 504 if isinstance(error, asyncio.TimeoutError) else 502
            raise Failure(status, f"the connection to the upstream failed: {type(error).__name__}", UNREACHED) from None

    async def get(self, url: str) -> Any:
        async with self.open("GET", url, timeout=_QUESTION_TIMEOUT) as response:
            return parse_json(await response.read())

    async def post(self, url: str, body: Json) -> Any:
        async with self.open("POST", url, json=body) as response:
            return parse_json(await response.read())

    async def chunks(self, url: str, body: Json) -> AsyncGenerator[Json, None]:
        """A reply that is not streamed is one chunk. Only the chunks can tell whether a stream was whole."""
        async with self.open("POST", url, json=body) as response:
            async for data, is_error in _payloads(response):
                if is_error or (chunk := parse_json(data)).get("error") or chunk.get("object") == "error":
                    raise self._failure(None, data)
                yield chunk

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _failure(self, status: int | None, data: bytes, retry_after: str | None = None) -> Failure:
        """Without a status, the error stood in the stream."""
        try:
            body = parse_json(data)
        except ValueError:
            body = data.decode(errors="replace")
        error = body.get("error") or body if isinstance(body, dict) else body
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


async def _payloads(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[bytes, bool]]:
    """Each with whether it is marked as an error."""
    if response.content_type == "application/json":
        yield await response.read(), False
    elif response.content_type == "application/x-ndjson":
        async for line in response.content:
            yield line, False
    else:
        async for event in _events(response):
            if event.data.strip() == "[DONE]":
                return
            if event.data.strip() and event.event != "ping":
                yield event.data.encode(), event.event == "error"


def _events(response: aiohttp.ClientResponse) -> httpx2.EventSource:
    async def received() -> AsyncIterator[bytes]:
        with suppress(aiohttp.ClientPayloadError):
            async for data in response.content.iter_any():
                yield data
        yield b"\n\n"  # some servers leave their last event open

    headers = {"Content-Type": "text/event-stream; charset=utf-8-sig"}
    stream = httpx2.Response(200, headers=headers, content=received(), request=httpx2.Request("POST", "/"))
    return httpx2.EventSource(stream, _LONGEST_EVENT)
