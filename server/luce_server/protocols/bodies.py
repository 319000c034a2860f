"""Reads a request's JSON, within limits that keep its time and memory in proportion."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from luce_server.failures import Failure
from luce_server.protocols.large_json import has_more_values, parse_in_blocks
from pflash.errors import ContextOverflowError, RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 64 << 20
MAX_VALUES = 500_000  # each takes about a hundred bytes once it is parsed, and may take two in the body
_BODY_SECONDS = 120  # or a stalled upload would hold its place in the queue
_SMALL_BYTES = 16 << 10  # read in less time than a thread takes to hand it back
_HUGE_BYTES = 2 << 20
_readers = {is_huge: ThreadPoolExecutor(1, "reading") for is_huge in (False, True)}  # a usual one waits for no huge one


def too_large() -> Failure:
    return Failure(413, f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


async def read_body(http: web.Request, interpret: Callable[[dict[str, Any]], T], recalling: str | None = None) -> T:
    """What `interpret` makes of the body. Only a small one is read on the event loop, unless it has the field
    `recalling`, which brings more."""
    data = await received(http)
    if len(data) <= _SMALL_BYTES:
        body = parsed(data)
        if not (recalling and body.get(recalling)):
            return interpret(body)
        return await asyncio.get_running_loop().run_in_executor(_readers[False], interpret, body)
    reader = _readers[len(data) > _HUGE_BYTES]
    return await asyncio.get_running_loop().run_in_executor(reader, _read_large, data, interpret)


def _read_large(data: bytearray, interpret: Callable[[dict[str, Any]], T]) -> T:
    """The collector would walk the growing body again and again, and take longer than the reading does."""
    gc.disable()
    try:
        return interpret(parsed(data))
    finally:
        gc.enable()


async def received(http: web.Request) -> bytearray:
    try:
        return await (_pieces(http) if http.content.is_eof() else asyncio.wait_for(_pieces(http), _BODY_SECONDS))
    except asyncio.TimeoutError:
        raise Failure(408, f"the request body did not arrive within {_BODY_SECONDS} seconds") from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
        raise RequestError("the request body is cut short, or its encoding is damaged") from None


async def _pieces(http: web.Request) -> bytearray:
    """Piece by piece, because aiohttp's `read` inflates a compressed body in one step, and keeps a copy."""
    data = bytearray()
    async for piece in http.content.iter_any():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large()
        if len(data) > _SMALL_BYTES:
            await asyncio.sleep(0)
    return data


def parsed(data: bytearray) -> dict[str, Any]:
    """Empties `data`, which the parser would otherwise copy."""
    if data.startswith(b"\xef\xbb\xbf"):
        del data[:3]
    if has_more_values(data, MAX_VALUES):
        raise Failure(413, f"the request body is over the limit of {MAX_VALUES} JSON values")
    try:
        body = parse_in_blocks(data)
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it has more than 200 levels")
        raise RequestError(f"the request body is not valid JSON in UTF-8: {cause}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body should be an object")
    return body


def refuse_too_many_values(arguments: list[str]) -> None:
    """Calls carry JSON within the body's strings, and it is parsed too."""
    if sum(map(len, arguments)) > MAX_VALUES:
        data = bytearray()
        for text in arguments:
            data += text.encode()
        if has_more_values(data, MAX_VALUES):
            raise ContextOverflowError(f"the calls' arguments are over the limit of {MAX_VALUES} JSON values")
