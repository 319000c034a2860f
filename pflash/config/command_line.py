"""The settings table as flags and as a reference page, and what every command does around its work."""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from importlib import metadata

from pflash._native import GPU_BACKEND, NativeError
from pflash.config.resolve import Given
from pflash.config.settings import COMMON, TABLE
from pflash.config.table.entry import Entry
from pflash.config.values import BOOLEAN, CURVE
from pflash.errors import PflashError


def add_flags(parser: argparse._ActionsContainer, only: Iterable[str] = TABLE, shown: bool = True) -> None:
    for field in only:
        entry = TABLE[field]
        if not entry.flags:
            continue
        text = _with_default(entry) if shown else argparse.SUPPRESS
        if entry.kind is BOOLEAN:
            parser.add_argument(*entry.flags, dest=field, action="store_const", const=["1"], help=text)
        else:
            count: int | str = "+" if entry.kind is CURVE else 1
            parser.add_argument(*entry.flags, dest=field, nargs=count, metavar=entry.kind.placeholder, help=text)


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    build = f"{GPU_BACKEND or 'CPU-only'} build"
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('pflash')} ({build})")


def add_server_flags(parser: argparse.ArgumentParser, usage: str, topics: Collection[str] = COMMON) -> None:
    """Takes every flag. --help shows those of `topics`, and --help-all every setting."""
    parser.usage = f"%(prog)s {usage} [options]"
    parser.formatter_class = partial(argparse.HelpFormatter, max_help_position=27)
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag and variable, and exit")
    for topic in topics:
        add_flags(parser.add_argument_group(topic), COMMON[topic])
    add_flags(parser, [field for field in TABLE if not any(field in COMMON[topic] for topic in topics)], shown=False)


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(parser.format_help(), "every setting, as a flag or an environment variable:", sep="\n")
        is_server = parser.prog == "luce_server"
        for entry in TABLE.values():
            flags = entry.flags if entry.kind is BOOLEAN else [f"{it} {entry.kind.placeholder}" for it in entry.flags]
            values = zip(
                ("", "built-in: ", "release: "), (entry.kind.allowed, entry.builtin, entry.release), strict=True
            )
            details = "; ".join(label + text for label, text in values if text)
            text = entry.help if entry.kind is BOOLEAN and not entry.variables else f"{entry.help} [{details}]"
            others = [name for name in entry.llama_server if is_server and name not in entry.names]
            print("  " + ", ".join(flags + entry.variables + others))
            print(textwrap.indent(textwrap.fill(text, 72, break_on_hyphens=False), " " * 6))
        parser.exit()


def _with_default(entry: Entry) -> str:
    default = entry.release or entry.builtin
    is_said = default is None or entry.kind is BOOLEAN or "Default:" in entry.help
    return entry.help if is_said else f"{entry.help} Default: {default}."


def given_flags(arguments: argparse.Namespace) -> dict[str, str]:
    return {field: " ".join(words) for field in TABLE if (words := getattr(arguments, field, None))}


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
        names = ", ".join(f"`{name}`" for name in dict.fromkeys(entry.names + entry.llama_server))
        builtin, release = (f"`{text}`" if text else "" for text in (entry.builtin, entry.release))
        cells = (
            [builtin, release, entry.kind.allowed]
            if entry.kind is not BOOLEAN or entry.variables
            else ["off", "", "takes no value"]
        )
        rows.append("| " + " | ".join([names, *cells, entry.help]) + " |")
    return "\n".join(rows)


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
