"""The settings table as flags and as a reference page, and what every command does around its work."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping

from pflash._native import NativeError
from pflash.config.resolve import Given
from pflash.config.settings import TABLE, Entry
from pflash.config.values import BOOLEAN, CURVE
from pflash.errors import PflashError


def add_flags(parser: argparse._ActionsContainer, only: Iterable[str] = TABLE) -> None:
    for field in only:
        entry = TABLE[field]
        if not entry.flags:
            continue
        if entry.kind is BOOLEAN:
            parser.add_argument(*entry.flags, dest=field, action="store_const", const=["1"], help=entry.help)
        else:
            count: int | str = "+" if entry.kind is CURVE else 1
            parser.add_argument(*entry.flags, dest=field, nargs=count, metavar="VALUE", help=_describe(entry))


def given_flags(arguments: argparse.Namespace) -> dict[str, str]:
    return {field: " ".join(words) for field in TABLE if (words := getattr(arguments, field, None))}


def describe_variables() -> str:
    lines = (f"  {name}\n      {_describe(entry)}" for entry in TABLE.values() for name in entry.variables)
    return "environment:\n" + "\n".join(lines)


def describe_values(given: Mapping[str, Given]) -> str:
    """Each setting with its value and its source."""
    lines = []
    for field, entry in TABLE.items():
        text, source = entry.builtin, "built-in"
        if item := given.get(field):
            text, source = item.text, item.source
            if source in entry.names:
                source = "flag" if source in entry.flags else "environment"
        lines.append(f"{entry.names[0]:<38} {'(unset)' if text is None else text:<16} [{source}]")
    return "\n".join(lines)


def reference_table() -> str:
    rows = ["| Name | Built-in | Release | Values | Meaning |", "|---|---|---|---|---|"]
    for entry in TABLE.values():
        names = ", ".join(f"`{name}`" for name in entry.names)
        builtin, release = (f"`{text}`" if text else "" for text in (entry.builtin, entry.release))
        cells = (
            [builtin, release, entry.kind.allowed]
            if entry.kind is not BOOLEAN or entry.variables
            else ["off", "", "takes no value"]
        )
        rows.append("| " + " | ".join([names, *cells, entry.help]) + " |")
    return "\n".join(rows)


def _describe(entry: Entry) -> str:
    defaults = [f"{name}: {text}" for name, text in (("default", entry.builtin), ("release", entry.release)) if text]
    return f"{entry.help} [{'; '.join([entry.kind.allowed, *defaults])}]"


def run_command(name: str, work: Callable[[], None]) -> int:
    """Logs to stderr, and turns the errors that users can act on into one line and an exit status."""
    logging.basicConfig(level=logging.WARNING, format=f"{name}: %(message)s")
    for package in ("pflash", "luce_server", "pflash_tools"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        work()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains again
        return 1
    except (PflashError, NativeError, OSError) as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
