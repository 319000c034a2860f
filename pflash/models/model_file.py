"""A GGUF file whose shape, tensors and tokenizer have been checked, so that native code can trust it."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pflash.models.shape import tensor_shapes, unused_tensors
from pflash.models.shape_metadata import read_shape
from pflash.models.split_files import open_gguf
from pflash.models.tensor_layouts import plain_tensors, with_multipliers
from pflash.models.tokenizer import Tokenizer
from pflash.models.unread_keys import check_unread_keys
from pflash.models.vocabulary import Vocabulary


class ModelFile:
    def __init__(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        self.file = open_gguf(path)
        if metadata:
            self.file.override(metadata)
        self.shape = read_shape(self.file)
        check_unread_keys(self.file, self.shape)
        expected = tensor_shapes(self.shape)
        trunk = {name: tensor for name, tensor in self.file.tensors.items() if self._in_trunk(name)}
        self.tensors = plain_tensors(self.file, trunk, expected)
        self.file.check_tensors(self.tensors, expected)
        if unknown := self.tensors.keys() - expected.keys() - unused_tensors(self.shape):
            raise self.file.unsupported(f"variant of {self.shape.architecture}: it has a tensor {min(unknown)}")
        self.tensors = with_multipliers(self.tensors, self.shape)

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
