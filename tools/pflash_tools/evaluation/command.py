"""Measures how much evidence and how many answers survive compression, beside BM25, truncation and chance."""

import argparse
import json
from pathlib import Path

from pflash.compression.compressor import Shortener
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import parse_value
from pflash.errors import RequestError
from pflash_tools.corpus.pasting import PLACES
from pflash_tools.corpus.records import read_data_sets
from pflash_tools.evaluation.answering import Answerer
from pflash_tools.evaluation.cases import CasePlan, cases_of
from pflash_tools.evaluation.measuring import METHODS, Measurer
from pflash_tools.evaluation.report import print_table, summarise
from pflash_tools.evaluation.run_file import RunFile
from pflash_tools.options import DEVICE_FLAGS, check_output, count, require_extra
from pflash_tools.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help='JSONL with "question", "passages", "gold" and "answers"; one a set')
    add("--drafter", dest="model", metavar="MODEL", help="default: Qwen3.5-0.8B")
    add("--target", metavar="MODEL", help="also measure this model's answers")
    ratios = "separated by commas; `default` lets pflash choose (default: %(default)s)"
    add("--keep-ratio", dest="ratios", metavar="R,R", default="0.12,0.25", help=ratios)
    add("--methods", metavar="M,M", default=",".join(METHODS), help="default: %(default)s")
    add("--places", metavar="P,P", default=",".join(PLACES), help="of the question, in turn (default: %(default)s)")
    add("--tokens", type=count, metavar="N", default=6000, help="a prompt's length (default: %(default)s)")
    add("--questions", type=count, metavar="N", default=100, help="the most of a set (default: %(default)s)")
    add("--documents", type=count, metavar="N", help="the most of a set")
    add("--per-document", type=count, metavar="N", default=10, help="questions that share one (default: %(default)s)")
    add("--seed", type=int, metavar="N", default=0, help="of how prompts are composed")
    add("--run", dest="run_file", metavar="RUN.jsonl", type=Path, help="save each result here, and resume from it")
    add("--plot", metavar="OUT.png", type=Path, help="survival against the keep ratio, as PNG, SVG or PDF")
    add("--json", action="store_true", help="print the table as JSON")
    add_flags(parser, only=DEVICE_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    methods, places = _choices("--methods", arguments.methods, METHODS), _choices("--places", arguments.places, PLACES)
    ratios = list(dict.fromkeys(map(_ratio, arguments.ratios.split(","))))
    if arguments.run_file:
        check_output("--run", arguments.run_file, arguments.files)
    if arguments.plot:
        _check_plot(arguments.plot, arguments.files, any(ratios) and methods != ["full"])
    sets, run_file = read_data_sets(arguments.files), RunFile(arguments.run_file)

    threads = {"threads": parse_value("threads", arguments.threads[0], "--threads")} if arguments.threads else {}
    shortener = Shortener(arguments.model, given_flags(arguments).get("device"), **threads)
    answerer = Answerer(arguments.target, given_flags(arguments)) if arguments.target else None
    if not answerer and methods != ["full"]:
        methods = [method for method in methods if method != "full"]  # all of the evidence, by definition
    plan = CasePlan(
        arguments.tokens, arguments.questions, arguments.documents, arguments.per_document, places, arguments.seed
    )
    cases = [case for data in sets for case in cases_of(data, shortener.renderer.tokenizer, plan)]
    measurer = Measurer(shortener, answerer, run_file)
    rows = summarise([list(measurer.results(case, methods, ratios)) for case in progress(cases, "measuring")])

    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(rows)
    if arguments.plot:
        from pflash_tools.evaluation.plot import plot_survival

        plot_survival(rows, arguments.plot)


def _ratio(text: str) -> float | None:
    return None if text.strip() == "default" else float(parse_value("keep_ratio", text.strip(), "--keep-ratio"))


def _choices(flag: str, text: str, options: tuple[str, ...]) -> list[str]:
    chosen = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    if not set(chosen) <= set(options):
        raise RequestError(f"{flag} must be some of {', '.join(options)}, not {text!r}")
    return chosen


def _check_plot(path: Path, files: list[str], has_ratios: bool) -> None:
    check_output("--plot", path, files)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise RequestError(f"--plot {path} must end in .png, .svg or .pdf")
    if not has_ratios:
        raise RequestError("--plot needs a number in --keep-ratio, and a method that shortens")
    require_extra("matplotlib", "eval", "--plot")
