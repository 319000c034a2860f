"""Compresses the chats of a JSONL file, and prints them in the same order."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from pflash import Compressor
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import parse_value
from pflash.errors import PflashError, RequestError
from pflash.prompt.chat import parse_chat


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
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{file}, line {line}: not UTF-8 text; save the file as UTF-8") from None

    records = {}
    # Not splitlines(): JSON strings may hold other line separators as they are.
    for number, content in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        where = f"{file}, line {number}"
        if not content.strip():
            continue
        try:
            record = json.loads(content)
            if not isinstance(record, dict) or "messages" not in record:
                raise RequestError('each line must be an object with "messages"')
            parse_chat(record["messages"], record.get("tools"))
        except json.JSONDecodeError as error:
            raise RequestError(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}); each line must hold one whole object"
            ) from None
        except (RequestError, RecursionError) as error:
            raise RequestError(f"{where}: {error}") from None
        records[where] = record
    return records
