"""What catching up gains and costs, each figure against its limit. It exits with 1 if one is missed.

python benchmarks/catch_up.py TARGET.gguf --prefill-drafter DRAFTER.gguf [--tokens 120000] [server flags]
"""

import argparse
import asyncio
import math
import statistics
import sys
import time
from itertools import count

from luce_server.app import listening
from luce_server.service import Service
from pflash.config.command_line import add_server_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash_tools.bench_lookups import open_lookup_service
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import TimedReply, ask

_SHORT_TOKENS, _PROBE_SECONDS = 128, 0.37  # a period that is no multiple of a pass's, so that probes meet every block
_NOISE, _NOISE_SECONDS = 1.03, 0.01  # by which two runs of the same work may differ
_FOLLOW_UP = "Thank you. Could you say that more briefly?"
_DEFAULTS = {"port": "0", "enabled": "on", "catch_up": "on"}


class Trial:
    def __init__(self, service: Service, url: str, tokens: int, reply_tokens: int) -> None:
        assert service.catch_up, "these flags turn catching up off"
        self._service, self._catch_up, self._url = service, service.catch_up, url
        self._tokens, self._reply_tokens, self._seeds = tokens, reply_tokens, count(1)

    async def run(self) -> list[tuple[str, float, float]]:
        """Each figure's name, value and limit, in seconds."""
        await self._first_turn(self._message(self._tokens // 6))  # maps the weights in, and loads kernels
        self._service.forget()
        alone = [await self._short() for _ in range(7)]
        first = await self._first_turn(message := self._message(self._tokens))
        began, delays = time.perf_counter(), []
        usual = statistics.median(it.first_token_seconds for it in alone)
        while not await self._is_idle_within(_PROBE_SECONDS):
            delays.append((await self._short()).first_token_seconds - usual)
        caught_up = time.perf_counter() - began - len(delays) * min(map(_prefill_seconds, alone))
        if not delays:
            sys.exit("catching up ended before a short request could meet it: raise --tokens")
        print(f"{len(delays)} short requests: {usual:.3f} s alone, median delay {statistics.median(delays):.3f} s")
        followed = await self._follow_up(message, first.text, _FOLLOW_UP, way="caught_up")

        # The client begins the reply itself, which takes less time than generating it and leaves the same to read.
        begun = self._message(self._reply_tokens)
        turns = (message, first.text, "Now say it at length.")
        long = await ask(self._url, *turns, begun, max_tokens=1, continue_final_message=True)
        await self._is_idle_within(math.inf)
        after_long = await self._follow_up(*turns, begun + long.text, _FOLLOW_UP, way="whole")

        # The yardsticks come last, so that they are the ones that find their memory allocated.
        self._service.forget()
        self._service.catch_up = None
        before = await self._first_turn(message)
        prefill = _prefill_seconds(await self._first_turn(message, pflash=False))
        print(f"with catching up off: first token {before.first_token_seconds:.3f} s, uncompressed {prefill:.3f} s")
        self._service.catch_up = self._catch_up
        return [
            ("first token, against catch-up off", first.first_token_seconds, _noisy(before.first_token_seconds)),
            ("caught up, against 1.15x that prefill", caught_up, 1.15 * prefill),
            ("first token of the follow-up", followed, 0.25),
            ("longest delay of a short request", max(delays), 0.05),
            (f"follow-up to a {self._reply_tokens}-token reply", after_long, _noisy(followed * self._growth)),
        ]

    @property
    def _growth(self) -> float:
        """Of the text that a follow-up attends to."""
        return 1 + self._reply_tokens / self._tokens

    def _message(self, tokens: int) -> str:
        return message_of_length(self._service.renderer, tokens, next(self._seeds))

    async def _first_turn(self, message: str, **fields: bool) -> TimedReply:
        self._service.forget()
        return await ask(self._url, message, key=None, max_tokens=2, ignore_eos=True, **fields)

    async def _short(self) -> TimedReply:
        return await ask(self._url, self._message(_SHORT_TOKENS), max_tokens=1)

    async def _follow_up(self, *turns: str, way: str) -> float:
        reply = await ask(self._url, *turns, max_tokens=1)
        timings = reply.usage["timings"]
        print(
            f"follow-up: {timings['served_as']}, {timings['prefilled_tokens']} of {timings['effective_prompt_tokens']} "
            f"tokens prefilled, in {timings['prefill_ms']:.0f} ms of {timings['ttft_ms']:.0f}"
        )
        if timings["served_as"] != way:
            sys.exit(f"it should have been served as {way}: is --tokens over the threshold and within the context?")
        return reply.first_token_seconds

    def _is_busy(self) -> bool:
        pending = self._catch_up.summary()["pending"]
        if not all(conversation["has_room"] for conversation in pending):
            sys.exit("the memory plan has no room for the whole conversation")
        return bool(pending)

    async def _is_idle_within(self, seconds: float) -> bool:
        end = time.perf_counter() + seconds
        while self._is_busy() and time.perf_counter() < end:
            await asyncio.sleep(0.01)
        return not self._is_busy()


def _prefill_seconds(reply: TimedReply) -> float:
    return float(reply.usage["timings"]["prefill_ms"] / 1000)


def _noisy(seconds: float) -> float:
    return _NOISE * seconds + _NOISE_SECONDS


async def measure(service: Service, tokens: int, reply_tokens: int) -> bool:
    async with listening(service) as url:
        figures = await Trial(service, url, tokens, reply_tokens).run()
    for name, seconds, limit in figures:
        print(f"{name:<42}{seconds:8.3f} s   limit {limit:7.3f} s   {'pass' if seconds <= limit else 'FAIL'}")
    return all(seconds <= limit for _, seconds, limit in figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target")
    parser.add_argument("--tokens", type=int, default=120000)
    parser.add_argument("--reply-tokens", type=int, default=4000)
    add_server_flags(parser, "TARGET")
    arguments = parser.parse_args()
    service = open_lookup_service(arguments.target, resolve_settings(_DEFAULTS | given_flags(arguments)))
    return int(not asyncio.run(measure(service, arguments.tokens, arguments.reply_tokens)))


if __name__ == "__main__":
    sys.exit(main())
