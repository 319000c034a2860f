"""DFlash drafts with random weights, each for the preset that its name begins with."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pflash.models.block_draft import DraftShape, Selector
from pflash.models.convert.writing import write_model
from pflash.models.gguf_file import GgufFile
from pflash.models.tensor_types import TensorType
from pflash.models.vocabulary import Vocabulary
from pflash_tools.random_weights import random_tensor

_LARGE = DraftShape(248320, 5120, (6, 20, 34, 48, 62), (2048,) * 5, 32, 8, 128, 17408, 8, 248070, Selector())
_TINY = DraftShape(2048, 256, (1, 3, 6), (24, 0), 4, 2, 64, 512, 8, 2000, Selector(rank=32, shortlist=8))
DRAFT_PRESETS = {
    "qwen3.8-27b-dflash2": _LARGE,
    "tiny-qwen35-dflash2": _TINY,
    "tiny-qwen35-dflash": replace(_TINY, block_rows=16, selector=None),
}


def synthesize_draft(
    shape: DraftShape, path: Path, kind: TensorType, seed: int = 0, target: Path | None = None
) -> None:
    """It gets the target's tokenizer if that is named. Only llama.cpp needs one."""
    words = Vocabulary.read(GgufFile(target, tensors=False)).metadata() if target else {}
    write_model(path, shape, {"general.name": "random weights"} | words, kind, partial(random_tensor, seed))
