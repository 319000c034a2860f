"""Converts a safetensors checkpoint to GGUF."""

import argparse
import re
from pathlib import Path

from pflash.errors import ModelError
from pflash.models.convert.conversion import CONVERSION_TYPES, convert, convert_projector
from pflash.models.hub import download_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, or a hub repository as owner/repo or hf:owner/repo")
    parser.add_argument("output", metavar="OUT.gguf", type=Path)
    parser.add_argument("--type", type=str.lower, choices=CONVERSION_TYPES, default="f16", help="default: f16")
    parser.add_argument("--mmproj", metavar="PROJECTOR.gguf", type=Path, help="also write the vision tower, in f16")


def run(arguments: argparse.Namespace) -> None:
    folder = Path(arguments.source).expanduser()
    name = folder.resolve().name
    if not folder.is_dir():
        name = arguments.source.removeprefix("hf:")
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise ModelError(f"{arguments.source} is neither a checkpoint's folder nor a hub repository (owner/repo)")
        folder = download_checkpoint(name)
    if arguments.mmproj:
        if arguments.mmproj.resolve() == arguments.output.resolve():
            raise ModelError("the model and its projector need a file each")
        convert_projector(folder, arguments.mmproj, "f16", name)
    convert(folder, arguments.output, arguments.type, name)
