"""How long a stream waits while a long request is scored and prefilled.

python benchmarks/shared_decode.py TARGET.gguf DRAFTER.gguf
"""

import argparse
import asyncio
import time
from itertools import pairwise

import aiohttp

from luce_server.app import listening
from luce_server.assembly import open_service
from luce_server.service import Service
from pflash.config.resolve import resolve_settings
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import ask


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
    arguments = parser.parse_args()
    settings = resolve_settings({"port": "0", "skip_park": "1", "speculator": "off"}, drafter=arguments.drafter)
    service = open_service(arguments.target, settings)
    print(service.target.description)
    asyncio.run(time_waits(service, arguments.tokens))


if __name__ == "__main__":
    main()
