"""What checking guesses costs; and what sampling costs, or with a DFlash draft what making the guesses does.

python benchmarks/decode_costs.py TARGET.gguf [--draft DFLASH.gguf]
"""

import argparse
import asyncio
import statistics
import time
import timeit
from functools import partial
from typing import Any

import numpy as np

from luce_server.app import listening
from luce_server.assembly import open_service
from luce_server.service import Service
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.runtime.memory import tune_memory
from pflash_tools.client import ask

_STEPS = 20
_GREEDY = _native.DrawOrder(_native.DrawRule(0, 0, 1, 0, 0, 0))
_SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "the server's default": {"temperature": None},
    "top_p alone": {"temperature": 1, "top_p": 0.9},
    "penalties": {"temperature": 1, "presence_penalty": 1.5, "frequency_penalty": 0.5},
    "a grammar": {"temperature": 1, "grammar": "root ::= [a-z ]+"},
}


def step_seconds(decoder: _native.Decoder, start: _native.Sequence, guesses: int, accepted: int) -> float:
    """With drawing a token, and keeping what was accepted."""
    sequence, times = start.fork(), []
    for step in range(_STEPS):
        started = time.perf_counter()
        feed = _native.Feed(sequence, np.arange(step, step + guesses + 1), guesses + 1, guesses > 0)
        running = _native.Pass(decoder, [feed], _native.Phase.DECODE)
        running.finish_on_device().draw([0], [_GREEDY]).tokens()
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
    for streams in (1, 16) if decoder.predicts else ():
        leads = [(sequence.fork(), token) for token in range(streams)]
        seconds = statistics.median(timeit.repeat(partial(decoder.predict, leads, 7), number=1, repeat=9))
        print(f"  making 7 guesses for each of {streams} takes {1000 * seconds:.2f} ms")


async def time_samplers(service: Service) -> None:
    async with listening(service) as url:
        for name, fields in _SAMPLERS.items():
            reply = await ask(url, "Hello.", max_tokens=96, ignore_eos=True, **fields)
            print(f"{name}: {reply.usage['timings']['decode_tokens_per_sec']:.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--draft")
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 27000])
    arguments = parser.parse_args()
    guessing = {"draft": arguments.draft} if arguments.draft else {"speculator": "off"}
    service = open_service(arguments.target, resolve_settings({"port": "0", "catch_up": "off"} | guessing))
    tune_memory()
    print(service.target.description)
    for depth in arguments.depths:
        time_checks(service.target.engine._decoder, depth)
    if not arguments.draft:
        asyncio.run(time_samplers(service))


if __name__ == "__main__":
    main()
