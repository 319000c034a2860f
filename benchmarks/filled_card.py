"""Fills a server's KV pool, drafter sessions and places for requests, and sets its plan beside the real peaks.

python benchmarks/filled_card.py TARGET.gguf -- [luce_server's flags]
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from pflash._native import PAGE_TOKENS
from pflash.engine.limits import SHORT_TOKENS, SPARE_PAGES, pages_for
from pflash.models.model_file import ModelFile
from pflash.models.placement import HOST
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import TimedReply, ask

_REPLY_TOKENS, _FILLER_TOKENS = 16, 32768
_USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
_REPEATING = {"logit_bias": {"97": 100}, "model": "any:full"}  # one token over and over, so that guesses are made


class Filling:
    def __init__(self, url: str, renderer: Renderer, reply_tokens: int) -> None:
        self._url, self._renderer, self._seeds, self._reply_tokens = url, renderer, count(), reply_tokens
        self.plan = self.properties()["plan"]

    def properties(self) -> dict[str, Any]:
        with urllib.request.urlopen(self._url + "/props") as page:
            return dict(json.load(page))

    async def pool(self, whole_context: bool) -> None:
        """With uncompressed prompts, which stay in the prefix cache."""
        left, most = self.plan["pages"] - SPARE_PAGES - 2, self.plan["context"] - _REPLY_TOKENS
        wanted = most if whole_context else min(most, _FILLER_TOKENS)
        while left > 0:
            await self._send("uncompressed", self._message(tokens := min(wanted, left * PAGE_TOKENS)), model="any:full")
            left, wanted = left - pages_for(tokens) - 1, min(most, _FILLER_TOKENS)

    async def sessions(self, conversations: int, tokens: int, follows_up: bool) -> None:
        messages = [self._message(tokens) for _ in range(conversations)]
        answers = [await self._send("a conversation", message) for message in messages]
        for message, answer in zip(messages, answers, strict=True) if follows_up else ():
            await self._send("a follow-up", message, answer.text, "And more briefly?")

    async def places(self) -> None:
        """First short prompts that guess; then as many as can run, which takes one short prompt among long ones."""
        parallel = self.plan["choices"]["parallel"]
        for lengths, tokens in (
            ([100] * parallel, min(64, self._reply_tokens)),
            ([SHORT_TOKENS + 50] * parallel + [100], self._reply_tokens),
        ):
            messages = [self._message(length) for length in lengths]
            replies = await asyncio.gather(
                *(ask(self._url, message, max_tokens=tokens, ignore_eos=True, **_REPEATING) for message in messages)
            )
            together = max(
                sum(
                    other.first_token_seconds <= reply.first_token_seconds < other.last_token_seconds
                    for other in replies
                )
                for reply in replies
            )
            guessed = sum(reply.usage["timings"]["draft_tokens"] for reply in replies)
            seconds = max(reply.last_token_seconds for reply in replies)
            print(f"{len(replies)} requests: {together} ran at once, {guessed} guesses, {seconds:.1f} s", flush=True)

    def _message(self, tokens: int) -> str:
        return message_of_length(self._renderer, tokens, next(self._seeds))

    async def _send(self, name: str, *turns: str, **fields: Any) -> TimedReply:
        most = min(_REPLY_TOKENS, self._reply_tokens)
        reply = await ask(self._url, *turns, max_tokens=most, ignore_eos=True, **fields)
        timings = reply.usage["timings"]
        report = timings.get("pflash", {})
        print(
            f"{name}: {reply.usage['prompt_tokens']} tokens, {timings['effective_prompt_tokens']} served, "
            f"{timings['cached_prefix_tokens']} cached, first token {reply.first_token_seconds:.2f} s "
            f"(parking {report.get('park_ms', 0) / 1000:.2f} s), {timings['decode_tokens_per_sec']:.0f} tokens/s "
            f"{report.get('pflash_fallback', '')}",
            flush=True,
        )
        return reply


async def fill(filling: Filling, arguments: argparse.Namespace) -> None:
    await filling.pool(arguments.whole_context)
    if "drafter" in filling.plan["peaks"]:
        await filling.sessions(arguments.conversations, arguments.raw_tokens, not arguments.no_follow_ups)
    await filling.places()


@contextmanager
def server_of(target: Path, flags: list[str]) -> Iterator[str]:
    started, command = time.perf_counter(), [sys.executable, "-m", "luce_server", str(target), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        log = server.stderr
        assert log
        try:
            while not (listening := re.search(r"listening on (\S+)", line := log.readline())):
                print(line or sys.exit("the server did not start"), end="")
            print(f"ready after {time.perf_counter() - started:.1f} s")
            threading.Thread(target=log.read, daemon=True).start()  # or a full pipe would stop the server
            yield listening[1]
        finally:
            server.kill()


@contextmanager
def nvml_readings() -> Iterator[list[int]]:
    """In bytes, above what the card held before. They are there afterwards."""
    idle, readings = int(subprocess.check_output(_USED_MIB)), list[int]()
    with subprocess.Popen([*_USED_MIB, "--loop-ms=25"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
            readings += [(int(used) - idle) << 20 for used in watcher.communicate()[0].split()]


def print_row(name: str, planned: int, real: int) -> None:
    excess = f"{planned / real - 1:+.1%}" if real else ""
    print(f"{name:<20}{planned:>18,}{real:>18,}{(planned - real) / 2**20:>+10,.0f}{excess:>9}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--raw-tokens", type=int, default=130000, help="of each conversation")
    parser.add_argument("--conversations", type=int, default=2)
    parser.add_argument("--reply-tokens", type=int, default=256, help="enough for all requests to overlap")
    parser.add_argument("--whole-context", action="store_true", help="quantised KV takes most workspace then")
    parser.add_argument("--no-follow-ups", action="store_true")
    parser.add_argument("--no-nvml", action="store_true", help="for the CPU and AMD cards")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_intermixed_args()
    model = ModelFile(arguments.target)

    with ExitStack() as stack:
        readings = [] if arguments.no_nvml else stack.enter_context(nvml_readings())
        url = stack.enter_context(server_of(arguments.target, arguments.flags))
        filling = Filling(url, Renderer(ChatTemplate.of(model), model.tokenizer), arguments.reply_tokens)
        try:
            asyncio.run(fill(filling, arguments))
        finally:
            plan, peaks = filling.plan, filling.properties()["peak_bytes"]
            print(f"{'peak bytes':<20}{'planned':>18}{'real':>18}{'MiB':>10}")
            for role, uses in plan["peaks"].items():
                for use in filter(lambda use: uses[use] or peaks[role][use], uses):
                    print_row(f"{role} {use}", uses[use], peaks[role][use])
                print_row(f"{role} in all", sum(uses.values()), peaks[role]["all"])
    if readings:
        card = next(iter(plan["devices"].values()))
        if not card["shared"]:
            print_row(
                "runtime",
                card["lines"]["runtime"],
                max(readings) - sum(peaks[r]["all"] for r in plan["peaks"] if r != HOST),
            )
        print_row("the card, by NVML", sum(card["lines"].values()) - card["shared"], max(readings))


if __name__ == "__main__":
    main()
