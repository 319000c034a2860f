"""Times real requests over HTTP: to our server, which takes luce_server's flags, or to any OpenAI-compatible URL."""

import argparse
import asyncio
import json
import statistics
from contextlib import suppress
from itertools import product

from rich.console import Console
from rich.table import Table

from luce_server.app import listening
from pflash.config.command_line import add_server_flags, given_flags
from pflash.config.resolve import parse_value, resolve_settings
from pflash.config.settings import TABLE
from pflash.engine.sampling import Sampling
from pflash.errors import PflashError, SettingsError
from pflash.prompt.chat import parse_json
from pflash_tools.bench_lookups import open_lookup_service
from pflash_tools.bench_targets import OtherServer, OwnServer, Sample
from pflash_tools.options import count

Row = dict[str, float]

_WITH_SPREAD = ("ttft_s", "decode_tok_s", "total_tok_s")
_SAMPLING_FIELDS = [name for name in Sampling.__dataclass_fields__ if name != "logit_bias"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a GGUF path, hf:owner/repo[:type], or a server's base URL")
    parser.add_argument("--drafter", dest="bench_drafter", metavar="MODEL", help="compress with this drafter")
    parser.add_argument("--model", dest="bench_model", metavar="NAME", help="with a URL; default: the only one listed")
    parser.add_argument("--tokens", type=_counts, required=True, metavar="N[,N]", help="the prompt lengths")
    parser.add_argument("--streams", type=_counts, default=[1], metavar="N[,N]", help="requests at once; default: 1")
    parser.add_argument("--reply-tokens", type=count, default=64, metavar="N", help="default: 64")
    parser.add_argument(
        "--sampling",
        type=_sampling,
        default="greedy",
        metavar="HOW",
        help="greedy (the default), server for its own defaults, or fields such as temperature=0.7,top_k=20",
    )
    parser.add_argument("--runs", type=count, default=1, metavar="N", help="repeat each case N times; default: 1")
    parser.add_argument("--warm", action="store_true", help="also time the same request again, and a follow-up to it")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object per case")
    add_server_flags(parser, "TARGET --tokens N[,N]", ["compression", "memory and speed"])
    parser.epilog = "With a URL, --api-key is the only one of the server's flags that applies."


def _counts(text: str) -> list[int]:
    return [count(item.strip()) for item in text.split(",")]


def _sampling(text: str) -> dict[str, object]:
    """As fields of a request."""
    if text in ("greedy", "server"):
        return {"temperature": 0 if text == "greedy" else None}
    fields = {name.strip(): value for name, _, value in (item.partition("=") for item in text.split(","))}
    with suppress(ValueError):
        if fields.keys() <= set(_SAMPLING_FIELDS):
            return {"temperature": None} | {name: parse_json(value) for name, value in fields.items()}
    raise argparse.ArgumentTypeError(f"must be greedy, server, or NAME=NUMBER for any of {', '.join(_SAMPLING_FIELDS)}")


def run(arguments: argparse.Namespace) -> None:
    measure = _measure_url if "://" in arguments.target else _measure_model
    title, rows = asyncio.run(measure(arguments))
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    keys = [key for key in rows[0] if not key.endswith(("_min", "_max"))]
    table = Table(*keys, title=title, box=None)
    for row in rows:
        table.add_row(*(_cell(row, key) for key in keys))
    Console(width=240, markup=False).print(table)


async def _measure_model(arguments: argparse.Namespace) -> tuple[str, list[Row]]:
    if arguments.bench_model:
        raise SettingsError("--model names a model at a URL, but TARGET is not a URL")
    settings = resolve_settings(
        {"port": "0", "catch_up": "off"} | given_flags(arguments), drafter=arguments.bench_drafter
    )
    if settings.disk_folder:
        raise PflashError("bench times cold caches, so it does not take --kv-cache-dir")
    service = open_lookup_service(arguments.target, settings)
    async with listening(service) as url:
        return await _measure_cases(OwnServer(service, url, arguments.warm, arguments.sampling), arguments)


async def _measure_url(arguments: argparse.Namespace) -> tuple[str, list[Row]]:
    flags = given_flags(arguments)
    # The flag alone: the key in the environment is our own server's, and must not be sent to another.
    key = parse_value("api_key", flags.pop("api_key"), "--api-key").get_secret_value() if "api_key" in flags else None
    local = [TABLE[field].flags[0] for field in flags]
    local += [flag for flag, given in (("--drafter", arguments.bench_drafter), ("--warm", arguments.warm)) if given]
    if local:
        raise SettingsError(f"{local[0]} needs a model as TARGET; it cannot be applied to a server at a URL")
    url = parse_value("upstream", arguments.target, "TARGET")
    return await _measure_cases(OtherServer(url, key, arguments.bench_model, arguments.sampling), arguments)


async def _measure_cases(server: OwnServer | OtherServer, arguments: argparse.Namespace) -> tuple[str, list[Row]]:
    await server.prepare(arguments.tokens)
    rows = []
    for tokens, streams in product(arguments.tokens, arguments.streams):
        runs = [await server.measure(tokens, streams, arguments.reply_tokens, run) for run in range(arguments.runs)]
        rows.append(summarize([sample for samples in runs for sample in samples]))
    return server.description, rows


def summarize(samples: list[Sample]) -> Row:
    """Each median is a value that was measured, so counts stay whole."""
    row = {key: statistics.median_high(sample[key] for sample in samples) for key in samples[0]}
    for key in _WITH_SPREAD:
        values = [sample[key] for sample in samples]
        row |= {f"{key}_min": min(values), f"{key}_max": max(values)}
    return {key: round(value, 4) for key, value in row.items()}


def _cell(row: Row, key: str) -> str:
    least, most = row.get(f"{key}_min", 0), row.get(f"{key}_max", 0)
    median, low, high = (f"{round(value, 3 if value < 10 else 1):,}" for value in (row[key], least, most))
    return median if least == most else f"{median} ({low} to {high})"
