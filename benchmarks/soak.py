"""Sends a running server a seeded mix of good, malformed and abandoned requests, and watches its memory.

If the server catches up, the requests come in waves, and a short request is timed in each lull while it does.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import aiohttp

_HANG_SECONDS = 180
_SAMPLES = 10
_WAVE, _LULL_SECONDS = 2, 3  # requests for each client, and the longest pause after them
_FLAT = 0.05  # the most that memory may grow over the second half, when the caches are full
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_FUNCTION = {"name": "count", "parameters": _SCHEMA}
_EXTRAS: dict[str, list[dict[str, Any]]] = {
    "/v1/chat/completions": [
        {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ],
    "/v1/messages": [{"tools": [{"name": "count", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}}],
    "/v1/messages/count_tokens": [],
    "/v1/responses": [{"tools": [{"type": "function"} | _FUNCTION]}],
    "/v1/completions": [{"logprobs": 2}],
}
_KINDS = {"whole": 7, "streamed": 7, "malformed": 3, "left waiting": 1, "left streaming": 1, "left uploading": 1}


class Client:
    """It holds one conversation at a time, and goes on with it through any protocol."""

    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        self._session, self._random = session, random.Random(seed)
        self._messages: list[dict[str, str]] = []
        self._reply = ""

    async def send(self) -> tuple[str, str]:
        """The kind of request, and what came of it."""
        (kind,) = self._random.choices(list(_KINDS), list(_KINDS.values()))
        path = self._random.choice(list(_EXTRAS))
        body = self._body(path) | {"stream": kind in ("streamed", "left streaming")}
        if kind in ("left waiting", "left streaming"):
            body |= {"max_tokens": 500, "ignore_eos": True}
        data = json.dumps(body).encode()
        if kind == "malformed":
            wrong = json.dumps(body | {"temperature": "hot"}).encode()
            data = self._random.choice([data[: len(data) // 2], b"\xff" + data, b"[" * 5000, wrong, b""])
        if kind in ("left waiting", "left uploading"):
            with suppress(asyncio.TimeoutError):
                sent = _stalling(data) if kind == "left uploading" else data
                return kind, await asyncio.wait_for(self._post(path, sent, False), self._random.uniform(0.01, 1))
            return kind, "left"
        try:
            return kind, await asyncio.wait_for(self._post(path, data, kind == "left streaming"), _HANG_SECONDS)
        except asyncio.TimeoutError:
            return kind, "hang"

    async def _post(self, path: str, data: bytes | AsyncIterator[bytes], leaves: bool) -> str:
        async with self._session.post(path, data=data) as response:
            text = await (response.content.readline() if leaves else response.read())
            response.close()
            is_plain = response.ok and path == "/v1/chat/completions" and text.startswith(b"{")
            self._reply = (is_plain and json.loads(text)["choices"][0]["message"]["content"]) or "A number."
            return "error in stream" if response.ok and re.search(rb'"error": {', text) else str(response.status)

    def _body(self, path: str) -> dict[str, Any]:
        draw = self._random
        if not self._messages or draw.random() < 0.3:
            lines = (f"Entry {line} is {draw.randrange(10**6)}." for line in range(draw.choice([1, 5, 30, 120])))
            self._messages = [{"role": "user", "content": "\n".join(lines) + "\n\nWhat is entry 0?"}]
        else:
            question = f"And entry {draw.randrange(120)}?"
            self._messages += [{"role": "assistant", "content": self._reply}, {"role": "user", "content": question}]
        self._reply = "A number."
        key = {"/v1/responses": "input", "/v1/completions": "prompt"}.get(path, "messages")
        prompt = self._messages[0]["content"] if key == "prompt" else self._messages
        return {key: prompt, "max_tokens": draw.randint(1, 16)} | draw.choice([{}, {}, *_EXTRAS[path]])


async def _stalling(data: bytes) -> AsyncIterator[bytes]:
    yield data[:10]
    await asyncio.Event().wait()


async def _metric(session: aiohttp.ClientSession, name: str) -> float:
    async with session.get("/metrics") as response:
        return float(re.findall(rf"(?m)^{name} (\S+)", await response.text())[0])


async def _catching_up(session: aiohttp.ClientSession) -> dict[str, Any] | None:
    async with session.get("/status/json") as response:
        state: dict[str, Any] | None = (await response.json())["catch_up"]
        return state


async def _short_request(session: aiohttp.ClientSession) -> float:
    began = time.perf_counter()
    async with session.post("/v1/completions", json={"prompt": str(began), "max_tokens": 1}) as response:
        response.raise_for_status()
    return time.perf_counter() - began


async def _lull(session: aiohttp.ClientSession, draw: random.Random) -> list[float]:
    """Lets the server catch up for a while. Returns the times of short requests that met it at work."""
    while await _metric(session, "pflash_live_requests"):
        await asyncio.sleep(0.05)
    times, end = [], time.monotonic() + draw.uniform(0, _LULL_SECONDS)
    while time.monotonic() < end:
        await asyncio.sleep(draw.uniform(0.1, 0.5))
        if not (state := await _catching_up(session)) or not any(it["has_room"] for it in state["pending"]):
            break
        times.append(await _short_request(session))
    return times


async def soak(url: str, requests: int, clients: int, most_delay: float) -> list[str]:
    """Returns what went wrong."""
    outcomes, megabytes = Counter[tuple[str, str]](), list[float]()
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=None)) as session:

        async def work(client: Client, numbers: Iterator[int]) -> None:
            for number in numbers:
                while (result := await client.send())[1] == "503":  # it does not count towards the requests
                    outcomes[result] += 1
                    await asyncio.sleep(1)
                outcomes[result] += 1
                if number % (requests // _SAMPLES) == 0:
                    megabytes.append(await _metric(session, "process_resident_memory_bytes") / 10**6)

        numbers, crowd = iter(range(1, requests + 1)), [Client(session, seed) for seed in range(clients)]
        wave = _WAVE * clients if await _catching_up(session) else requests
        alone, delays, draw = statistics.median([await _short_request(session) for _ in range(9)]), [], random.Random(0)
        for _ in range(0, requests, wave):
            share = islice(numbers, wave)
            await asyncio.gather(*(work(client, share) for client in crowd))
            delays += [seconds - alone for seconds in await asyncio.wait_for(_lull(session, draw), _HANG_SECONDS)]
        await asyncio.sleep(1)
        still_live = await _metric(session, "pflash_live_requests")
        caught_up = await _catching_up(session)

    problems = [f"{still_live:.0f} requests never ended"] if still_live else []
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind:<16}{outcome:<16}{count}")
        if outcome not in ("400" if kind == "malformed" else "200", "503", "left"):
            problems.append(f"{count} {kind} requests: {outcome}")
    if caught_up:
        print(f"catching up: {caught_up['tokens_read']} tokens read; ended {caught_up['outcomes']}")
        if failed := caught_up["outcomes"]["failed"]:
            problems.append(f"catching up failed {failed} times")
    if delays:
        print(f"{len(delays)} requests beside it: delay {statistics.median(delays):.3f} s, at most {max(delays):.3f}")
        if max(delays) > most_delay:
            problems.append(f"a request waited {max(delays):.3f} s while the server caught up")
    print("resident MB:", *(f"{size:.0f}" for size in megabytes))
    if (growth := megabytes[-1] / megabytes[len(megabytes) // 2 - 1] - 1) > _FLAT:
        problems.append(f"memory grew by {growth:.0%} over the second half")
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--most-delay", type=float, default=0.05, help="seconds that catching up may cost a request")
    given = parser.parse_args()
    sys.exit("; ".join(asyncio.run(soak(given.url, given.requests, given.clients, given.most_delay))) or None)
