"""An encoder's GGUF file, checked so that native code can trust it."""

import copy
import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from gguf import GGMLQuantizationType, quantize

from pflash import _native
from pflash.models.encoder.adapter import Adapter
from pflash.models.encoder.shape import POSITIONS, TOKEN_TYPES, EncoderShape
from pflash.models.encoder.vocabulary import EncoderVocabulary
from pflash.models.gguf_file import StoredTensor
from pflash.models.loading import native_tensors
from pflash.models.split_files import open_gguf
from pflash.models.tensor_layouts import plain_tensors

STANDS_IN_FOR = "pflash.stands_in_for"


class EncoderFile:
    def __init__(self, path: Path) -> None:
        self.adapter: Adapter = {}
        self.file = open_gguf(path)
        self.shape = EncoderShape.read(self.file)
        expected = self.shape.tensor_shapes()
        self.tensors = plain_tensors(self.file, self.file.tensors, expected)
        if types := self.tensors.get(TOKEN_TYPES):  # llama.cpp writes a single type as a vector
            self.tensors[TOKEN_TYPES] = types.rows(0, len(types.data))
        self.file.check_tensors(self.tensors, expected)
        if unknown := self.tensors.keys() - expected.keys():
            raise self.file.error(f"unsupported variant of an encoder: it has a tensor {min(unknown)}")

    @cached_property
    def fingerprint(self) -> str:
        """Tells one trained model from another. It is the same for any quantisation, by us or by llama.cpp, because
        it reads only the norms. Random weights may state that of the model that they stand in for."""
        if stated := self.file.get(STANDS_IN_FOR, str, ""):
            return stated
        norms = [self.tensors[name].floats() for name in self.shape.tensor_shapes() if "_norm." in name]
        return hashlib.sha256(np.concatenate(norms).astype("<f2").tobytes()).hexdigest()[:16]

    @cached_property
    def vocabulary(self) -> EncoderVocabulary:
        vocabulary = EncoderVocabulary.read(self.file)
        if len(vocabulary.tokens) > self.shape.vocabulary:
            raise self.file.error(f"{len(vocabulary.tokens)} tokens, but only {self.shape.vocabulary} embeddings")
        return vocabulary

    @cached_property
    def tokenizer(self) -> "tokenizers.Tokenizer":
        vocabulary = self.vocabulary
        try:
            return vocabulary.tokenizer()
        except Exception as error:  # the library raises nothing narrower
            raise self.file.error(f"the tokenizer is damaged: {error}") from None

    def with_adapter(self, adapter: Adapter) -> "EncoderFile":
        """It loads with a second, adapted set of blocks after its own."""
        model = copy.copy(self)
        model.adapter = adapter
        vars(model).pop("_weights", None)
        return model

    def block_range(self, adapted: bool) -> tuple[int, int]:
        first = self.shape.blocks * adapted
        return first, first + self.shape.blocks

    def load(self, backend: _native.Backend) -> _native.Encoder:
        shape = self.shape
        sizes = shape.width, self.block_range(bool(self.adapter))[1], shape.heads, shape.ffn_width
        blocks = _native.BlocksShape(*sizes, shape.epsilon, _native.Activation.GELU, post_norm=True)
        pooling = getattr(_native.Pooling, shape.pooling.upper())
        spec = _native.EncoderShape(shape.vocabulary, shape.positions, blocks, pooling)
        try:
            return _native.Encoder(backend, spec, self._weights)
        except _native.NativeError as error:
            raise self.file.error(f"cannot be loaded on {backend.description}: {error}") from None

    @cached_property
    def _weights(self) -> dict[str, list[_native.Tensor]]:
        weights = {role: [self.tensors[name] for name in parts] for role, parts in self.shape.roles().items()}
        if types := self.tensors.get(TOKEN_TYPES):
            weights["positions"] = [StoredTensor.from_floats(self.tensors[POSITIONS].floats() + types.floats()[0])]
        for role, parts in self.shape.roles().items() if self.adapter else ():
            block, _, name = role.partition(".")
            if name:
                weights[f"{int(block) + self.shape.blocks}.{name}"] = [self._adapted(part) for part in parts]
        return native_tensors(weights)

    def _adapted(self, name: str) -> StoredTensor:
        """In 8 bits whatever the file has, since fewer would round the change away."""
        if name not in self.adapter:
            return self.tensors[name]
        values = self.tensors[name].floats() + self.adapter[name].up @ self.adapter[name].down
        return StoredTensor(GGMLQuantizationType.Q8_0, values.shape, quantize(values, GGMLQuantizationType.Q8_0))
