"""Sends streamed chat requests to any OpenAI-compatible server, and times them as a client sees them."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from pflash.config.values import BASE_URL
from pflash.errors import PflashError

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)
_OUTPUTS = ("content", "reasoning_content", "reasoning", "tool_calls")


class RefusedError(PflashError):
    """The server answered with an error status."""


@dataclass(frozen=True)
class TimedReply:
    text: str
    first_token_seconds: float
    last_token_seconds: float
    usage: dict[str, Any]
    gaps: list[float]  # seconds between the chunks that followed tokens


async def ask(url: str, *turns: str, key: str | None = None, **fields: Any) -> TimedReply:
    """The turns are the user's and the assistant's, alternating. A temperature of None is left to the server."""
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, "temperature": 0, **fields}
    if body["temperature"] is None:
        del body["temperature"]
    arrivals: list[tuple[float, dict[str, Any]]] = []
    usage: dict[str, Any] = {}
    sent = time.perf_counter()
    async with _request(url, "/chat/completions", key, body) as response:
        async for line in response.content:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            seconds, chunk = time.perf_counter() - sent, json.loads(data)
            if chunk.get("error"):
                raise PflashError(f"the request failed: {_error_message(data)}")
            arrivals += [(seconds, choice) for choice in chunk.get("choices") or ()]
            usage = chunk.get("usage") or usage
        if not any(choice.get("finish_reason") for _, choice in arrivals):
            raise PflashError(f"{url} did not stream a reply to its end")
        text = "".join((choice.get("delta") or {}).get("content") or "" for _, choice in arrivals)
        # Some servers open the reply before they have read the prompt. Ours does so with the first token.
        is_ours = "effective_prompt_tokens" in (usage.get("timings") or {})
        tokens = [seconds for seconds, choice in arrivals if is_ours or _follows_a_token(choice)]
    return TimedReply(text, tokens[0], tokens[-1], usage, [later - earlier for earlier, later in pairwise(tokens)])


async def listed_models(url: str, key: str | None) -> list[str]:
    async with _request(url, "/models", key) as response:
        return [str(entry["id"]) for entry in json.loads(await response.read())["data"]]


@asynccontextmanager
async def _request(url: str, path: str, key: str | None, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
    address, headers = BASE_URL.parse(url) + path, {"Authorization": f"Bearer {key}"} if key else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as session,
            session.request("GET" if body is None else "POST", address, json=body) as response,
        ):
            if response.status != 200:
                reason = _error_message(await response.read())
                raise RefusedError(f"{address} refused the request with status {response.status}: {reason}")
            yield response
    except (aiohttp.ClientError, HttpProcessingError) as error:
        raise PflashError(f"no complete answer from {address}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PflashError(f"{address} does not answer in OpenAI's format: {error!r}") from None


def _follows_a_token(choice: dict[str, Any]) -> bool:
    return bool(choice.get("finish_reason")) or any(map((choice.get("delta") or {}).get, _OUTPUTS))


def _error_message(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(data.decode(errors="replace").split())[:300]
