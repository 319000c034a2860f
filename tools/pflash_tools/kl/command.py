"""Measures how far each setting moves a model's predictions from a reference, and what it costs in time."""

import argparse
import json
from pathlib import Path

import numpy as np

from pflash import _native
from pflash.config.command_line import add_flags, given_flags
from pflash.errors import RequestError, SettingsError
from pflash_tools.documents import add_encoding_flag, read_document
from pflash_tools.kl.comparing import print_table, run_against, saved_against, summarise
from pflash_tools.kl.predictions import SUFFIX, Predictions
from pflash_tools.kl.running import Setting
from pflash_tools.options import DEVICE_FLAGS, check_output, count, require_extra

_PHASES = {"prefill": _native.Phase.PREFILL, "decode": _native.Phase.DECODE}
_WINDOWS, _WINDOW_TOKENS = 32, 1024
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference", metavar="REFERENCE", help=f"a setting, usually unquantised, or a *{SUFFIX} of logits"
    )
    parser.add_argument(
        "compared",
        metavar="SETTING",
        nargs="*",
        help='"MODEL FLAGS" in quotes, or saved logits. Flags alone keep the model before. The first is the baseline',
    )
    parser.add_argument("--text", metavar="FILE", help="plain text to cut the windows from")
    add_encoding_flag(parser)
    parser.add_argument("--windows", type=count, metavar="N", help=f"default: {_WINDOWS}")
    parser.add_argument(
        "--window-tokens", type=count, metavar="N", help=f"the second half is scored; default: {_WINDOW_TOKENS}"
    )
    parser.add_argument("--top", type=count, default=1024, metavar="N", help="tokens beside the bucket; default: 1024")
    parser.add_argument("--phase", choices=_PHASES, default="prefill", help="whose kernels score; default: prefill")
    parser.add_argument("--save", type=Path, metavar=f"OUT{SUFFIX}", help="keep the reference's logits")
    parser.add_argument("--plot", type=Path, metavar="OUT.png")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_flags(parser.add_argument_group("for every setting"), DEVICE_FLAGS)


def mark_settings(words: list[str]) -> list[str]:
    """argparse takes a word that starts with a dash for one of its own options, unless it has a space."""
    return [f"{word} " if word == "--fp8-weights" else word for word in words]


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    source, *compared = _open_all([arguments.reference, *arguments.compared], given_flags(arguments))
    phase = _PHASES[arguments.phase]
    if isinstance(source, Setting):
        size = arguments.windows or _WINDOWS, arguments.window_tokens or _WINDOW_TOKENS
        text = read_document(arguments.text, arguments.encoding)
        reference = source.predict(source.cut_windows(text, *size), arguments.top, phase)
    else:
        reference = source.top(arguments.top)
    if arguments.save:
        reference.save(arguments.save)
    if not compared:
        return

    for each in compared:
        _check_comparable(reference, each)
    rows = summarise(
        [
            run_against(reference, each, phase) if isinstance(each, Setting) else saved_against(reference, each)
            for each in compared
        ]
    )
    windows, scored, top = reference.ids.shape
    title = f"From {reference.source}: {windows} windows of {reference.tokens.shape[1]:,} tokens, top {top:,}"
    if arguments.json:
        sizes = {"windows": windows, "window_tokens": reference.tokens.shape[1], "scored_tokens": scored, "top": top}
        print(json.dumps({"version": 1, "reference": reference.source, **sizes, "settings": rows}, indent=2))
    else:
        print_table(rows, title)
    if arguments.plot:
        from pflash_tools.kl.plot import plot_settings

        plot_settings(rows, title, arguments.plot)


def _is_saved(text: str) -> bool:
    return text.endswith(SUFFIX)


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.compared and (arguments.plot or arguments.json or not arguments.save):
        raise SettingsError("name a SETTING to compare with the reference, or only --save it")
    if _is_saved(arguments.reference):
        if arguments.text or arguments.windows or arguments.window_tokens:
            raise SettingsError("saved logits bring their own windows: leave out --text, --windows and --window-tokens")
    elif not arguments.text:
        raise SettingsError("give --text FILE to cut the windows from")
    if 1 in (arguments.windows, arguments.window_tokens):
        raise SettingsError("--windows and --window-tokens must be at least 2")
    inputs = [arguments.reference, *arguments.compared, arguments.text or ""]
    for flag, path, suffixes in (("--save", arguments.save, (SUFFIX,)), ("--plot", arguments.plot, _PLOT_SUFFIXES)):
        if path:
            check_output(flag, path, inputs)
            if path.suffix not in suffixes:
                raise SettingsError(f"{flag} {path} must end in {' or '.join(suffixes)}")
    if arguments.plot:
        require_extra("matplotlib", "eval", "--plot")


def _open_all(texts: list[str], shared_flags: dict[str, str]) -> list[Setting | Predictions]:
    """Before anything runs, so that a mistake in the last one wastes no time."""
    opened: list[Setting | Predictions] = []
    for text in texts:
        model = next((each.name for each in reversed(opened) if isinstance(each, Setting)), None)
        opened.append(Predictions.load(Path(text)) if _is_saved(text) else Setting(text, shared_flags, model))
    return opened


def _check_comparable(reference: Predictions, other: Setting | Predictions) -> None:
    if len(reference.tokens) < 2:
        raise RequestError(f"an interval needs at least 2 windows, but {reference.source} has 1")
    if isinstance(other, Setting):
        other.check(reference)
    elif not np.array_equal(other.tokens, reference.tokens) or other.ids.shape[1] != reference.ids.shape[1]:
        raise RequestError(f"the logits of {other.source} were saved for other windows than the reference's")
