"""Sends one streamed chat request and times it as a client sees it."""

import json
import time
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import aiohttp

from pflash.errors import PflashError


@dataclass(frozen=True)
class TimedReply:
    text: str
    first_token_seconds: float
    usage: dict[str, Any]


async def ask(url: str, *turns: str, **fields: Any) -> TimedReply:
    """The turns are the user's and the assistant's, alternating."""
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    body = {"messages": messages, "stream": True, "temperature": 0, **fields}
    arrivals, pieces = [], []
    usage: dict[str, Any] = {}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
        sent = time.perf_counter()
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if response.status != 200:
                raise PflashError(f"the server refused the request: {(await response.json())['error']['message']}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                arrivals.append(time.perf_counter())
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise PflashError(f"the request failed: {chunk['error']['message']}")
                pieces += [choice["delta"].get("content", "") for choice in chunk["choices"]]
                usage = chunk.get("usage", usage)
    return TimedReply("".join(pieces), arrivals[0] - sent, usage)
