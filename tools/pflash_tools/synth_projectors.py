"""Projectors with seeded random weights. Each is named after the preset of the model that it serves."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from pflash.models.convert.writing import write_model
from pflash.models.tensor_types import TensorType
from pflash.models.vision.families import FAMILIES
from pflash.models.vision.shape import PATCHES, VisionShape
from pflash.models.vocabulary import Vocabulary
from pflash_tools.random_weights import random_tensor

_gemma4 = partial(VisionShape, mean=(0, 0, 0), deviation=(1, 1, 1))
PROJECTOR_PRESETS = {
    "qwen3.8-27b-vision": VisionShape("qwen3vl_merger", 1152, 27, 16, 4304, 16, 2, 48, 5120),
    "smollm2-135m-vision": VisionShape("idefics3", 768, 12, 12, 3072, 16, 4, 32, 576, most_tiles=4),
    "gemma-4-31b-vision": _gemma4("gemma4v", 1152, 27, 16, 4304, 16, 3, 10240, 5376, is_standardised=True),
    "tiny-qwen35-vision": VisionShape("qwen3vl_merger", 64, 2, 2, 80, 16, 2, 8, 256),
    "tiny-llama-vision": VisionShape("idefics3", 64, 2, 2, 96, 16, 2, 4, 256, most_tiles=2),
    "tiny-gemma3-vision": VisionShape("gemma3", 64, 2, 2, 80, 14, 2, 8, 256),
    "tiny-gemma4-vision": _gemma4("gemma4v", 64, 2, 2, 80, 16, 3, 1024, 256),
}


def synthesize_projector(shape: VisionShape, path: Path, kind: TensorType, seed: int = 0) -> None:
    def source(name: str, size: tuple[int, ...], stored_as: TensorType) -> NDArray[Any]:
        if len(size) == 1 and name.endswith((".weight", "_scale")):  # a norm's
            return np.asarray(1 + random_tensor(seed, f"{name}.change", size, stored_as))
        gain = float(np.prod(size[1:-1])) ** -0.5 if name.startswith(PATCHES) else 1
        return random_tensor(seed, name, size, stored_as, gain)

    write_model(path, shape, {"general.name": "random weights"}, kind, source)


def with_image_marks(words: Vocabulary, architecture: str) -> Vocabulary:
    """Those that it lacks take the places of its last plain tokens, from which no others are merged."""
    needed = (mark for family in FAMILIES.values() if architecture in family.architectures for mark in family.tokens)
    marks = [mark for mark in dict.fromkeys(needed) if mark not in words.tokens]
    tokens, types, lost = list(words.tokens), list(words.types), set()
    spare = [token for token, kind in enumerate(types) if kind in (TokenType.NORMAL, TokenType.UNUSED)]
    for token, mark in zip(spare[len(spare) - len(marks) :], marks, strict=True):
        lost.add(tokens[token])
        tokens[token], types[token] = mark, int(TokenType.CONTROL)
    merges = [merge for merge in words.merges if merge.replace(" ", "") not in lost]
    return replace(words, tokens=tokens, types=types, merges=merges)
