"""Decode speed with and without speculation, on a code edit and on prose. It needs real weights.

python benchmarks/speculation.py hf:HuggingFaceTB/SmolLM2-1.7B-Instruct:q8_0 [--speculator draft --draft MODEL]
"""

import argparse
import asyncio
import colorsys
import inspect
import statistics

from luce_server.app import listening
from luce_server.assembly import open_service
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash_tools.client import ask

_CODE = inspect.getsource(colorsys.rgb_to_hsv)
_REQUESTS = {
    "code edit": f"Rename `maxc` to `largest`, and reply with the whole function.\n```python\n{_CODE}```",
    "prose": "Write a short essay on why rivers mattered to early cities.",
}


async def compare(arguments: argparse.Namespace) -> None:
    flags = given_flags(arguments) | {"port": "0"}
    plain = {name: text for name, text in flags.items() if name != "draft"} | {"speculator": "off"}
    without, with_it = (open_service(arguments.model, resolve_settings(given)) for given in (plain, flags))
    async with listening(without) as plain_url, listening(with_it) as url:
        for name, request in _REQUESTS.items():
            ratios = []
            for _ in range(arguments.runs):
                slow, fast = [await ask(at, request, max_tokens=arguments.reply_tokens) for at in (plain_url, url)]
                if slow.text != fast.text:
                    raise SystemExit(f"the replies differ: {slow.text!r} and {fast.text!r}")
                timings = fast.usage["timings"]
                ratios.append(timings["decode_tokens_per_sec"] / slow.usage["timings"]["decode_tokens_per_sec"])
            print(
                f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"{fast.usage['completion_tokens']} tokens, {timings['accepted_draft_tokens']} of "
                f"{timings['draft_tokens']} guesses accepted",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--reply-tokens", type=int, default=256)
    add_flags(parser)
    asyncio.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
