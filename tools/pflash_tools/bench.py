"""Times real requests to the server, over HTTP. It takes luce_server's flags."""

import argparse
import asyncio
import json
import statistics
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from luce_server.app import listening
from luce_server.service import Service
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash.errors import PflashError
from pflash_tools.bench_text import message_of_length
from pflash_tools.client import ask

Row = dict[str, float]

_WARM_UP_TOKENS = 128
_FOLLOW_UP = "Thank you. Could you say that more briefly?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a GGUF path, or hf:owner/repo[:type]")
    parser.add_argument(
        "--drafter", dest="bench_drafter", metavar="MODEL", help="compress with this drafter, self-configured"
    )
    parser.add_argument("--tokens", type=_lengths, required=True, metavar="N[,N]", help="the prompt lengths")
    parser.add_argument("--reply-tokens", type=_positive, default=64, metavar="N", help="default: 64")
    parser.add_argument(
        "--runs", type=_positive, default=1, metavar="N", help="report the median of N requests; default: 1"
    )
    parser.add_argument("--warm", action="store_true", help="also time the same request again, and a follow-up to it")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object per length")
    add_flags(parser.add_argument_group("the server's flags"))


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _lengths(text: str) -> list[int]:
    return [_positive(item) for item in text.split(",")]


def run(arguments: argparse.Namespace) -> None:
    settings = resolve_settings({"port": "0"} | given_flags(arguments), drafter=arguments.bench_drafter)
    if settings.disk_folder:
        raise PflashError("bench times cold caches, so it does not take --kv-cache-dir")
    settings = replace(settings, fallback_spread=None, user_set=settings.user_set | {"fallback_spread"})
    service = Service(arguments.target, settings)
    rows = asyncio.run(_measure_all(service, arguments))
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    table = Table(*rows[0], title=service.device.backend.description, box=None)
    for row in rows:
        table.add_row(*(f"{value:,}" for value in row.values()))
    Console(width=160).print(table)


async def _measure_all(service: Service, arguments: argparse.Namespace) -> list[Row]:
    rows = []
    async with listening(service) as url:
        if service.context > 2 * _WARM_UP_TOKENS:  # maps the weights in
            await _measure(service, url, _WARM_UP_TOKENS, 2, seed=0, warm=False)
        for tokens in arguments.tokens:
            runs = [
                await _measure(service, url, tokens, arguments.reply_tokens, seed=1 + run, warm=arguments.warm)
                for run in range(arguments.runs)
            ]
            rows.append({key: round(statistics.median_high(run[key] for run in runs), 4) for key in runs[0]})
    return rows


async def _measure(service: Service, url: str, tokens: int, reply_tokens: int, seed: int, warm: bool) -> Row:
    message = message_of_length(service.renderer, tokens, seed)
    service.forget()
    service.device.backend.reset_peak()
    reply = await ask(url, message, max_tokens=reply_tokens, ignore_eos=True)
    timings = reply.usage["timings"]
    compression = timings.get("pflash", {})
    if "pflash_fallback" in compression:
        raise PflashError(f"compression failed at {tokens} tokens: {compression['pflash_fallback']['reason']}")
    row = {
        "tokens": reply.usage["prompt_tokens"],
        "served_tokens": timings["effective_prompt_tokens"],
        "score_s": compression.get("compress_ms", 0) / 1000,
        "select_s": compression.get("select_ms", 0) / 1000,
        "prefill_s": timings["prefill_ms"] / 1000,
        "ttft_s": reply.first_token_seconds,
        "decode_tok_s": timings["decode_tokens_per_sec"],
        "peak_device_bytes": service.device.backend.peak_bytes,
    }
    return row | await _measure_warm(url, message, reply.text) if warm else row


async def _measure_warm(url: str, message: str, answer: str) -> Row:
    repeated = await ask(url, message, max_tokens=1)
    followed = await ask(url, message, answer, _FOLLOW_UP, max_tokens=1)
    recalls = followed.usage["timings"].get("pflash", {}).get("unified", {}).get("recall", [])
    return {
        "repeat_ttft_s": repeated.first_token_seconds,
        "follow_up_ttft_s": followed.first_token_seconds,
        "recalled_tokens": sum(entry["tokens"] for entry in recalls),
    }
