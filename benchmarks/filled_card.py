"""Fills a server's context, drafter sessions and prefix cache, and sets its plan beside the peak that NVML reports.

python benchmarks/filled_card.py TARGET.gguf --raw-tokens 120000 -- [luce_server's flags]
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from pflash.models.model_file import ModelFile
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import ask

_REPLY_TOKENS = 32
_USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


async def fill(url: str, renderer: Renderer, arguments: argparse.Namespace, context: int) -> None:
    async def send(name: str, *turns: str, max_tokens: int = _REPLY_TOKENS, **fields: Any) -> str:
        reply = await ask(url, *turns, max_tokens=max_tokens, ignore_eos=True, **fields)
        timings = reply.usage["timings"]
        report = timings.get("pflash", {})
        print(
            f"{name}: {reply.usage['prompt_tokens']} tokens, {timings['effective_prompt_tokens']} served, "
            f"{timings['cached_prefix_tokens']} cached, first token {reply.first_token_seconds:.2f} s "
            f"(parking {report.get('park_ms', 0) / 1000:.2f} s), {timings['decode_tokens_per_sec']:.0f} tokens/s, "
            f"text {reply.text[:24]!r}...{reply.text[-24:]!r} {report.get('pflash_fallback', '')}",
            flush=True,
        )
        return reply.text

    messages = [message_of_length(renderer, arguments.raw_tokens, 1 + seed) for seed in range(arguments.conversations)]
    answers = [await send("a conversation", message) for message in messages]
    if not arguments.compressed_only:
        await send("uncompressed", message_of_length(renderer, context - _REPLY_TOKENS, 0), model="any:full")
        # These replies repeat one token, and last until all four run, so that each needs its memory for guesses.
        short = [message_of_length(renderer, 2000, 9 + seed) for seed in range(4)]
        await asyncio.gather(*(send("short", message, max_tokens=256, logit_bias={"97": 100}) for message in short))
    for message, answer in zip(messages, answers, strict=True):
        await send("a follow-up", message, answer, "And more briefly?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--raw-tokens", type=int, default=120000)
    parser.add_argument("--conversations", type=int, default=2)
    parser.add_argument("--compressed-only", action="store_true")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_intermixed_args()
    model = ModelFile(arguments.target)
    renderer = Renderer(ChatTemplate.of(model), model.tokenizer)

    idle = int(subprocess.check_output(_USED_MIB))
    command = [sys.executable, "-m", "luce_server", str(arguments.target), "--port", "0", *arguments.flags]
    started = time.perf_counter()
    with (
        subprocess.Popen([*_USED_MIB, "--loop-ms=25"], stdout=subprocess.PIPE, text=True) as watcher,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        assert server.stderr
        try:
            while not (listening := re.search(r"listening on (\S+)", line := server.stderr.readline())):
                print(line or sys.exit("the server did not start"), end="")
            print(f"ready after {time.perf_counter() - started:.1f} s")
            with urllib.request.urlopen(listening[1] + "/props") as page:
                plan = json.load(page)["plan"]
            asyncio.run(fill(listening[1], renderer, arguments, plan["context"]))
        finally:
            server.kill()
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split())) - idle
    (card,) = plan["devices"].values()
    planned = (sum(card["lines"].values()) - card["shared"]) >> 20
    print(
        f"planned {planned} MiB, NVML's peak {peak} MiB ({planned / peak - 1:+.1%}), cap {card['capacity'] >> 20} MiB"
    )


if __name__ == "__main__":
    main()
