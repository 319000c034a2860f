"""A GGUF file whose shape, tensors and tokenizer have been checked, so that native code can trust it."""

import re
from functools import cached_property
from pathlib import Path

from gguf import GGMLQuantizationType

from pflash.models.gguf_file import StoredTensor
from pflash.models.shape import TensorShapes, tensor_shapes
from pflash.models.shape_metadata import read_shape
from pflash.models.split_files import open_gguf
from pflash.models.tokenizer import Tokenizer
from pflash.models.vocabulary import Vocabulary

TENSOR_TYPES = tuple(
    GGMLQuantizationType[name]
    for name in (
        "F32",
        "F16",
        "BF16",
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ2_XXS",
        "IQ2_XS",
        "IQ2_S",
        "IQ3_XXS",
        "IQ3_S",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
    )
)

# Newer qwen35 files stack these pairs.
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.file = open_gguf(path)
        self.shape = read_shape(self.file)
        expected = tensor_shapes(self.shape)
        self.tensors = {name: tensor for name, tensor in self.file.tensors.items() if self._in_trunk(name)}
        self._split_merged(expected)
        for name, shape in expected.items():
            self._check(name, shape)
        if unknown := self.tensors.keys() - expected.keys():
            raise self.file.unsupported(f"variant of {self.shape.architecture}: it has a tensor {min(unknown)}")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = Vocabulary.read(self.file)
        if len(vocabulary.tokens) > self.shape.vocabulary:
            raise self.file.error(f"{len(vocabulary.tokens)} tokens, but only {self.shape.vocabulary} embeddings")
        return vocabulary

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self.vocabulary)
        except ValueError as error:
            raise self.file.error(f"the tokenizer is damaged: {error}") from None

    def _in_trunk(self, name: str) -> bool:
        """Multi-token-prediction blocks follow the trunk."""
        block = re.match(r"blk\.(\d+)\.", name)
        listed = self.file.get(f"{self.shape.architecture}.block_count", int)
        return not (block and self.shape.blocks <= int(block[1]) < listed)

    def _split_merged(self, expected: TensorShapes) -> None:
        for block in range(self.shape.blocks):
            for merged_name, part_names in _MERGED.items():
                merged, first, second = (f"blk.{block}.{name}.weight" for name in (merged_name, *part_names))
                if merged in self.tensors and first in expected:
                    cut, rows = expected[first][0], expected[first][0] + expected[second][0]
                    self._check(merged, (rows, self.shape.width))
                    whole = self.tensors.pop(merged)
                    self.tensors |= {first: whole.rows(0, cut), second: whole.rows(cut, rows)}

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        tensor: StoredTensor | None = self.tensors.get(name)
        if tensor is None:
            raise self.file.error(f"tensor {name} is missing")
        if tensor.shape != shape:
            raise self.file.error(f"tensor {name} has shape {tensor.shape}, but the metadata implies {shape}")
        if tensor.type not in TENSOR_TYPES:
            supported = [kind.name for kind in TENSOR_TYPES]
            raise self.file.unsupported(f"type {tensor.type.name} in tensor {name}", supported)
