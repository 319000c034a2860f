"""Trains a scoring head, the probes or a stage-2 combiner for a drafter, or an encoder's judge or reranker."""

import argparse
from dataclasses import replace
from pathlib import Path

from pflash.compression.assets.asset_file import HEAD, JUDGE, REQUEST_PROBE, SEGMENT_PROBE, STAGE2, AssetFile, AssetKind
from pflash.compression.assets.head import read_head
from pflash.compression.assets.loading import load_assets
from pflash.compression.assets.own_heads import own_head
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash.config.settings import Settings
from pflash.errors import RequestError
from pflash.models.encoder.encoder import Encoder
from pflash.models.encoder.file import EncoderFile
from pflash.models.hub import locate_model
from pflash.runtime.devices import open_device
from pflash_tools.corpus.library import library_sets
from pflash_tools.corpus.records import DataSet, read_data_sets
from pflash_tools.options import DEVICE_FLAGS, count, open_model, require_extra
from pflash_tools.training.capture import Capture
from pflash_tools.training.examples import Examples
from pflash_tools.training.judge.examples import public_examples, written_examples

# The head's ranker learns from the segment probe's segments, so that comes first.
_ASSETS: dict[str, tuple[AssetKind, ...]] = {
    "head": (HEAD,),
    "segment-probe": (SEGMENT_PROBE,),
    "request-probe": (REQUEST_PROBE,),
    "stage2": (STAGE2,),
    "all": (SEGMENT_PROBE, REQUEST_PROBE, HEAD),
}
_LIBRARY_QUESTIONS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("asset", choices=[*_ASSETS, "reranker", "judge"], help="all: both probes and the head")
    add("model", metavar="MODEL", help="the drafter, or for the judge the encoder: a GGUF path or hf:owner/repo[:type]")
    add(
        "files",
        metavar="FILE",
        nargs="*",
        help="JSONL of questions or of requests; default: made from Python's library",
    )
    add("--out", metavar="FOLDER", type=Path, required=True, help="for the new files; it is made if need be")
    add("--start", metavar="HEAD.gguf", type=Path, help="from `pflash calibrate`: the tap, and the heads to start from")
    add("--scale", metavar="X", type=_scale, default=1.0, help="of the examples and the steps (default: 1)")
    add("--tokens", metavar="N", type=count, default=6000, help="a composed document's length (default: %(default)s)")
    add("--features", metavar="FOLDER", type=Path, help="where captured features are kept; default: the cache folder")
    add_flags(parser, only=(*DEVICE_FLAGS, "encoder"))


def _scale(text: str) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 100, not {text!r}")
    return float(text)


def run(arguments: argparse.Namespace) -> None:
    require_extra("torch", "train", "training")
    sets = read_data_sets(arguments.files)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise RequestError(f"--out {arguments.out} must be a folder")
    if arguments.asset == "judge":
        return _train_judge(sets, arguments)
    if not any(data.questions for data in sets):
        sets += library_sets(_LIBRARY_QUESTIONS)
    for kind in (HEAD, REQUEST_PROBE) if arguments.asset == "stage2" else ():
        if not (arguments.out / kind.file_name).exists():
            raise RequestError(f"stage 2 needs {arguments.out / kind.file_name}; run `pflash train all` first")

    drafter, device, settings = open_model(arguments.model, arguments)
    start_file = arguments.out / HEAD.file_name if arguments.asset == "stage2" else arguments.start
    start = (
        read_head(AssetFile(start_file, HEAD, drafter, None))
        if start_file
        else own_head(drafter, Settings(mode="budget_only"))
    )
    capture = Capture(drafter, device, max(start.taps), arguments.features or settings.cache_dir)
    arguments.out.mkdir(parents=True, exist_ok=True)

    import torch

    from pflash_tools.training.reranker import train_reranker
    from pflash_tools.training.steps import Steps

    torch.set_num_threads(settings.threads or torch.get_num_threads())
    examples = Examples(sets, capture, arguments.scale, arguments.tokens)
    if arguments.asset == "reranker":
        if settings.encoder is None:
            raise RequestError("a reranker needs an encoder; name one with --prefill-encoder")
        assets = load_assets(drafter, replace(settings, safeguards=False), may_calibrate=False)
        encoder = Encoder.open(settings.encoder, device, settings.cache_dir)
        return train_reranker(examples, start, assets, encoder, arguments.out)
    steps = Steps(examples, start, arguments.out)
    for kind in _ASSETS[arguments.asset]:
        steps.run(kind)


def _train_judge(sets: list[DataSet], arguments: argparse.Namespace) -> None:
    settings = resolve_settings(given_flags(arguments))
    device = open_device(settings.device, settings.threads, settings.gpu_kernels)
    encoder = EncoderFile(locate_model(arguments.model, settings.cache_dir))
    arguments.out.mkdir(parents=True, exist_ok=True)

    import torch

    from pflash_tools.training.judge.training import train_judge

    torch.set_num_threads(settings.threads or torch.get_num_threads())
    examples = written_examples() + public_examples(sets)
    print(train_judge(examples, encoder, device, arguments.out / JUDGE.file_name, arguments.scale))
