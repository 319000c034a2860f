"""An encoder's sizes, as llama.cpp's `bert` files state them, and the tensors that follow from them."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pflash.models.gguf_file import GgufFile
from pflash.models.keys import Keys
from pflash.models.layers import Roles, TensorShapes

ARCHITECTURE = "bert"
POSITIONS, TOKEN_TYPES = "position_embd.weight", "token_types.weight"
_POOLINGS = {0: "mean", 1: "mean", 2: "first"}  # by llama.cpp's number; with 0 it leaves the choice to the caller
_WINDOW_KEY = "pflash.window"
_LEAST_WINDOW = 3  # a token between the two marks


@dataclass(frozen=True)
class EncoderShape:
    architecture: ClassVar[str] = ARCHITECTURE
    vocabulary: int
    width: int
    blocks: int
    heads: int
    ffn_width: int
    positions: int
    window: int  # the most tokens that it reads at once, the marks at both ends included
    epsilon: float = 1e-12
    token_types: int = 2  # every token is of the first type
    pooling: str = "mean"  # or "first"

    @classmethod
    def read(cls, file: GgufFile) -> "EncoderShape":
        if (architecture := file.get("general.architecture", str)) != ARCHITECTURE:
            raise file.error(f"is not a text encoder: its architecture is {architecture!r}, not {ARCHITECTURE!r}")
        keys = Keys(file, ARCHITECTURE)
        pooling = _POOLINGS.get(keys.size("pooling_type", 1, lowest=0))
        if pooling is None or file.get(keys.prefix + "attention.causal", bool, False):
            raise file.error("an encoder must attend both ways, and pool by the mean or by the first token")
        if "token_embd.weight" not in file.tensors:
            raise file.error("tensor token_embd.weight is missing")
        positions, types = keys.size("context_length", lowest=_LEAST_WINDOW), file.tensors.get(TOKEN_TYPES)
        shape = cls(
            vocabulary=file.tensors["token_embd.weight"].shape[0],
            width=keys.size("embedding_length"),
            blocks=keys.size("block_count"),
            heads=keys.size("attention.head_count"),
            ffn_width=keys.size("feed_forward_length"),
            positions=positions,
            window=min(positions, keys.size(_WINDOW_KEY, positions, lowest=_LEAST_WINDOW)),
            epsilon=keys.positive("attention.layer_norm_epsilon"),
            token_types=len(types.data) if types else 0,
            pooling=pooling,
        )
        if shape.blocks > len(file.tensors):
            raise file.error(f"tensors are missing: {len(file.tensors)} cannot make {shape.blocks} blocks")
        return shape

    def metadata(self) -> dict[str, Any]:
        keys = {
            "block_count": self.blocks,
            "context_length": self.positions,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": float(self.epsilon),
            "attention.causal": False,
            "pooling_type": 1 if self.pooling == "mean" else 2,
            _WINDOW_KEY: self.window,
        }
        types = {"tokenizer.ggml.token_type_count": self.token_types}
        return {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()} | types

    def roles(self) -> Roles:
        """By the names in csrc/model/encoder.h."""
        width = self.width
        biased: Roles = {"embedding_norm": {"token_embd_norm": (width,)}}
        block: Roles = {
            "mixer_in": {f"attn_{name}": (width, width) for name in "qkv"},
            "mixer_out": {"attn_output": (width, width)},
            "mixer_norm": {"attn_output_norm": (width,)},
            "ffn_in": {"ffn_up": (self.ffn_width, width)},
            "ffn_out": {"ffn_down": (width, self.ffn_width)},
            "ffn_norm": {"layer_output_norm": (width,)},
        }
        for index in range(self.blocks):
            for role, parts in block.items():
                biased[f"{index}.{role}"] = {f"blk.{index}.{name}": size for name, size in parts.items()}
        roles: Roles = {
            "embedding": {"token_embd.weight": (self.vocabulary, width)},
            "positions": {POSITIONS: (self.positions, width)},
        }
        for role, parts in biased.items():
            roles[role] = {f"{name}.weight": size for name, size in parts.items()}
            roles[f"{role}_bias"] = {f"{name}.bias": size[:1] for name, size in parts.items()}
        return roles

    def block_matrices(self) -> TensorShapes:
        return {name: size for name, size in self.tensor_shapes().items() if name.startswith("blk.") and len(size) == 2}

    def tensor_shapes(self) -> TensorShapes:
        shapes = {name: size for parts in self.roles().values() for name, size in parts.items()}
        return shapes | ({TOKEN_TYPES: (self.token_types, self.width)} if self.token_types else {})
