"""Compresses the chats of a JSONL file, and prints them in the same order."""

import argparse
import json
import sys
from typing import Any

from pflash import Compressor
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import parse_value
from pflash.errors import PflashError, RequestError
from pflash.prompt.chat import parse_chat
from pflash_tools.json_lines import read_json_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.jsonl", help='one {"messages": [...]} per line; - reads standard input')
    parser.add_argument("--drafter", dest="model", metavar="MODEL", help="default: Qwen3.5-0.8B")
    parser.add_argument(
        "--keep-ratio", dest="ratio", metavar="R", help="the share of unpinned tokens to keep; default: by length"
    )
    parser.add_argument(
        "--threshold", dest="least", metavar="N", default="0", help="leave chats with fewer droppable tokens alone"
    )
    add_flags(parser, only=["device"])


def run(arguments: argparse.Namespace) -> None:
    ratio = None if arguments.ratio is None else parse_value("keep_ratio", arguments.ratio, "--keep-ratio")
    threshold = parse_value("threshold", arguments.least, "--threshold")
    records = _read_records(arguments.file)
    compressor = Compressor(arguments.model, device=given_flags(arguments).get("device"))
    for where, record in records.items():
        try:
            result = compressor.compress(record["messages"], ratio, threshold=threshold, tools=record.get("tools"))
        except PflashError as error:
            raise PflashError(f"{where}: {error}") from None
        sys.stdout.buffer.write(
            json.dumps(record | result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        )
        sys.stdout.buffer.flush()


def _read_records(file: str) -> dict[str, dict[str, Any]]:
    """Checks every line before any is compressed. The keys say where each record stands."""
    records = dict(read_json_lines(file))
    for where, record in records.items():
        try:
            if not isinstance(record, dict) or "messages" not in record:
                raise RequestError('each line must be an object with "messages"')
            parse_chat(record["messages"], record.get("tools"))
        except RequestError as error:
            raise RequestError(f"{where}: {error}") from None
    return records
