"""What checking guesses costs, and how long a stream waits while a long request is scored and prefilled.

python benchmarks/shared_decode.py TARGET.gguf DRAFTER.gguf
"""

import argparse
import asyncio
import statistics
import time
from itertools import pairwise

import aiohttp
import numpy as np

from luce_server.app import listening
from luce_server.assembly import open_service
from luce_server.service import Service
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import ask

_STEPS = 40
_GREEDY = _native.DrawOrder(_native.DrawRule(0, 0, 1, 0, 0, 0))


def step_seconds(decoder: _native.Decoder, start: _native.Sequence, guesses: int, accepted: int) -> float:
    """With drawing a token, and keeping what was accepted."""
    sequence, times = start.fork(), []
    for step in range(_STEPS):
        started = time.perf_counter()
        feed = _native.Feed(sequence, np.arange(step, step + guesses + 1), guesses + 1, guesses > 0)
        running = _native.Pass(decoder, [feed], _native.Phase.DECODE)
        running.finish_on_device().draw([0], [_GREEDY])
        running.keep({0: 1 + accepted} if guesses else {})
        del running
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_checks(decoder: _native.Decoder, depth: int) -> None:
    sequence = decoder.new_sequence()
    for _ in range(depth // 1000):
        _native.Pass(decoder, [_native.Feed(sequence, np.arange(1000))], _native.Phase.PREFILL).finish()
    plain = step_seconds(decoder, sequence, 0, 0)
    print(f"depth {depth}: a step takes {1000 * plain:.2f} ms")
    for guesses in (7, 31):
        right, wrong = (step_seconds(decoder, sequence, guesses, accepted) / plain for accepted in (guesses, 1))
        print(f"  with {guesses} guesses {right:.2f}x, or {wrong:.2f}x if only one is right")


async def time_waits(service: Service, tokens: int) -> None:
    message, arrivals, flowing = message_of_length(service.renderer, tokens, 1), [], asyncio.Event()

    async def listen(url: str) -> None:
        body = {"prompt": "Hello", "stream": True, "max_tokens": 8000, "ignore_eos": True}
        async with aiohttp.ClientSession() as session, session.post(url + "/v1/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    arrivals.append(time.perf_counter())
                if len(arrivals) == 20:
                    flowing.set()

    async with listening(service) as url:
        stream = asyncio.create_task(listen(url))
        await flowing.wait()
        reply = await ask(url, message, max_tokens=2)
        await asyncio.sleep(0.5)
        stream.cancel()
    waits = [after - before for before, after in pairwise(arrivals)]
    print(
        f"beside a request of {tokens} tokens (first token after {reply.first_token_seconds:.2f} s), "
        f"a stream waited at most {max(waits):.3f} s for a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("--tokens", type=int, default=120000)
    parser.add_argument("--depth", type=int, default=27000)
    arguments = parser.parse_args()
    settings = resolve_settings({"port": "0", "skip_park": "1", "speculator": "off"}, drafter=arguments.drafter)
    service = open_service(arguments.target, settings)
    print(service.target.description)
    for depth in (0, arguments.depth):
        time_checks(service.target.engine._decoder, depth)
    asyncio.run(time_waits(service, arguments.tokens))


if __name__ == "__main__":
    main()
