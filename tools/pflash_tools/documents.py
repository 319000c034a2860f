"""Reads plain text as editors and shells save it."""

import argparse
import json
import sys
from pathlib import Path

from pflash.errors import RequestError

_BINARY_OPENINGS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b")


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", type=_encoding, metavar="NAME", help="of plain text, such as cp1252; default: UTF-8, 16 or 32"
    )


def read_bytes(file: str) -> bytes:
    """`-` is standard input."""
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise RequestError(f"{file}: {error.strerror}") from None


def read_document(file: str, encoding: str | None = None) -> str:
    data = read_bytes(file)
    if data.startswith(_BINARY_OPENINGS) or "\0" in data.decode(encoding or json.detect_encoding(data), "replace"):
        raise RequestError(f"{file} is not plain text; save it as UTF-8 text, or name its encoding with --encoding")
    return decode(file, data, encoding, "mend it, or name the file's encoding: --encoding cp1252 for Windows-1252")


def decode(file: str, data: bytes, encoding: str | None, advice: str) -> str:
    """Its lines end in a line feed, however they were saved."""
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        line = max(before.count("\n"), before.count("\r")) + 1
        problem = f"line {line} is not {encoding.upper().removesuffix('-SIG')}, or has a character cut short"
        raise RequestError(f"{file} is not plain text throughout: {problem}; {advice}") from None


def _encoding(name: str) -> str:
    try:
        b"a".decode(name, "replace")
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"unknown text encoding {name!r}") from None
    return name
