"""A DFlash or DFlash2 file: a few layers that guess a block of tokens from the target's own residual."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pflash import _native
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.keys import Keys
from pflash.models.layers import Roles, TensorShapes
from pflash.models.model_file import ModelFile
from pflash.models.rope import plain_frequencies
from pflash.models.tensor_layouts import plain_tensors
from pflash.models.tensor_types import BLOCK_SIZES

ARCHITECTURE = "dflash"
MASK_KEY = "tokenizer.ggml.mask_token_id"
_SHRINK = 1 / 16  # of the target's residual, whose largest values F16 may not hold. A norm undoes it
_MOST_BLOCK_ROWS = 32
_OWN_COPIES = {"embedding": "token_embd.weight", "output": "output.weight"}  # most drafts use the target's
_ACCEPTED = ("attention.sliding_window", "rope.dimension_sections", "vocab_size", "sample_from_anchor")  # any value


@dataclass(frozen=True)
class Selector:
    """What DFlash2 adds: a short convolution along the block, and a choice among each position's best tokens."""

    taps: int = 2
    group: int = 16  # columns that share a change of a tap
    rank: int = 256
    shortlist: int = 16


@dataclass(frozen=True)
class DraftShape:
    architecture: ClassVar[str] = ARCHITECTURE
    vocabulary: int
    width: int
    tapped: tuple[int, ...]  # the target's blocks whose inputs it reads
    windows: tuple[int, ...]  # of each layer; 0 if it sees all tokens
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    block_rows: int  # the last token, and then the guesses
    mask_token: int
    selector: Selector | None
    rope_base: float = 1e7
    epsilon: float = 1e-6
    context: int = 262144
    is_causal: bool = False

    def roles(self) -> Roles:
        """By the names in csrc/model/block_draft.h, but for the taps."""
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        roles: Roles = {
            "features_norm": {"enc.output_norm.weight": (width,)},
            "output_norm": {"output_norm.weight": (width,)},
        }
        layer: Roles = {
            "mixer_norm": {"attn_norm.weight": (width,)},
            "queries_in": {"attn_q.weight": (queries, width)},
            "keys_values_in": {"attn_k.weight": (keys, width), "attn_v.weight": (keys, width)},
            "query_norm": {"attn_q_norm.weight": (self.head_size,)},
            "key_norm": {"attn_k_norm.weight": (self.head_size,)},
            "mixer_out": {"attn_output.weight": (width, queries)},
            "ffn_norm": {"ffn_norm.weight": (width,)},
            "ffn_in": {"ffn_gate.weight": (self.hidden, width), "ffn_up.weight": (self.hidden, width)},
            "ffn_out": {"ffn_down.weight": (width, self.hidden)},
        }
        if it := self.selector:
            roles["gate"] = {"selector_hidden.weight": (it.rank, width)}
            for side in ("predecessor", "successor"):
                roles[f"{side}s"] = {f"selector_{side}.weight": (self.vocabulary, it.rank)}
            for ours, theirs in (("mixer", "attn"), ("ffn", "ffn")):
                layer[f"{ours}_taps"] = {f"{theirs}_conv_base": (2, it.taps, width)}
                layer[f"{ours}_changes"] = {f"{theirs}_conv_proj.weight": (2 * it.taps * width // it.group, width)}
        for index in range(len(self.windows)):
            for role, parts in layer.items():
                roles[f"{index}.{role}"] = {f"blk.{index}.{name}": size for name, size in parts.items()}
        return roles

    def tensor_shapes(self) -> TensorShapes:
        shapes: TensorShapes = {"fc.weight": (self.width, len(self.tapped) * self.width)}
        return shapes | {name: size for parts in self.roles().values() for name, size in parts.items()}

    def metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "block_count": len(self.windows),
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "attention.causal": self.is_causal,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
            "block_size": self.block_rows,
            "target_layers": list(self.tapped),
        }
        if window := max(self.windows):
            keys["attention.sliding_window"] = window
            keys["attention.sliding_window_pattern"] = list(map(bool, self.windows))
        if it := self.selector:
            keys |= {"conv_kernel_size": it.taps, "conv_group_size": it.group}
            keys |= {"selector_rank": it.rank, "selector_top_k": it.shortlist}
        return {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()} | {MASK_KEY: self.mask_token}

    def native(self) -> _native.DraftShape:
        sizes, it = (self.heads, self.kv_heads, self.head_size, self.head_size), self.selector or Selector(0, 0, 0, 1)
        layers = [
            _native.AttentionShape(
                *sizes, False, False, 1, window, _native.Projects.KEYS_AND_VALUES, False, not self.is_causal
            )
            for window in self.windows
        ]
        numbers = self.hidden, self.block_rows, self.mask_token, it.taps, it.group, it.rank, it.shortlist
        return _native.DraftShape(list(self.tapped), layers, *numbers, self.epsilon, self.epsilon * _SHRINK**2)


def is_block_draft(file: GgufFile) -> bool:
    return file.metadata.get("general.architecture") == ARCHITECTURE


class BlockDraftFile:
    """Checked against the target, so that native code can trust it."""

    def __init__(self, file: GgufFile, target: ModelFile) -> None:
        self.file, self.shape = file, _read_shape(file, target)
        expected = self.shape.tensor_shapes()
        expected |= dict.fromkeys(_OWN_COPIES.values() & file.tensors.keys(), (self.shape.vocabulary, self.shape.width))
        self._tensors = plain_tensors(file, file.tensors, expected)
        if unknown := self._tensors.keys() - expected.keys():
            raise file.error(f"unsupported variant of DFlash: it has a tensor {min(unknown)}")
        file.check_tensors(self._tensors, expected)

    def weights(self) -> dict[str, list[StoredTensor]]:
        shape, stored, joint = self.shape, self._tensors, self._tensors["fc.weight"]
        weights = {role: [stored[name] for name in parts] for role, parts in shape.roles().items()}
        weights |= {role: [stored[name]] for role, name in _OWN_COPIES.items() if name in stored}
        if shape.width % BLOCK_SIZES[joint.type][0]:
            joint = StoredTensor.from_floats(joint.floats())
        for block, columns in zip(shape.tapped, np.hsplit(joint.data, len(shape.tapped)), strict=True):
            weights[f"tap.{block}"] = [replace(joint, shape=(shape.width,) * 2, data=np.ascontiguousarray(columns))]
        frequencies = plain_frequencies(shape.rope_base, shape.head_size)
        weights["frequencies"] = [StoredTensor.from_floats(frequencies)]
        weights["shrink"] = [StoredTensor.from_floats(np.full(shape.width, _SHRINK))]
        return {f"draft.{role}": parts for role, parts in weights.items()}


def _read_shape(file: GgufFile, target: ModelFile) -> DraftShape:
    keys = Keys(file, ARCHITECTURE)
    width, heads, layers = keys.size("embedding_length"), keys.size("attention.head_count"), keys.size("block_count")
    if layers > len(file.tensors):
        raise file.error(f"tensors are missing: {len(file.tensors)} cannot make {layers} blocks")
    window = keys.size("attention.sliding_window", 0, lowest=0)
    pattern = file.get(keys.prefix + "attention.sliding_window_pattern", list) if window else [False] * layers
    if len(pattern) != layers:
        raise file.error(f"{keys.prefix}attention.sliding_window_pattern must have one flag per block")
    sizes = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    shape = DraftShape(
        vocabulary=target.shape.vocabulary,
        width=width,
        tapped=tuple(file.get(keys.prefix + "target_layers", list)),
        windows=tuple(window * bool(slides) for slides in pattern),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=keys.size("attention.key_length", width // heads),
        hidden=keys.size("feed_forward_length"),
        block_rows=keys.size("block_size", 16, lowest=2),
        mask_token=file.get(MASK_KEY, int),
        selector=Selector(*map(keys.size, sizes)) if "selector_hidden.weight" in file.tensors else None,
        rope_base=keys.positive("rope.freq_base", 10000.0),
        epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        context=keys.size("context_length", DraftShape.context),
        is_causal=file.get(keys.prefix + "attention.causal", bool, False),
    )
    _check_fit(file, shape, target)
    understood = shape.metadata()
    for key, value in file.metadata.items():
        name = key.removeprefix(keys.prefix)
        is_neutral = not value or value in ("none", "silu") or (name.endswith("scale") and value == 1)
        if name != key and value != understood.get(key) and not (is_neutral or name.startswith(_ACCEPTED)):
            raise file.error(f"unsupported variant of DFlash: its metadata sets {key} to {value!r:.60}")
    return shape


def _check_fit(file: GgufFile, shape: DraftShape, target: ModelFile) -> None:
    blocks, tapped, ours = target.shape.blocks, shape.tapped, file.get("tokenizer.ggml.tokens", list, [])
    are_blocks = all(isinstance(block, int) and 0 <= block <= blocks for block in tapped)
    theirs, it = target.vocabulary.tokens, shape.selector
    faults = {
        f"it has a width of {shape.width}, not {target.shape.width}": shape.width != target.shape.width,
        f"it reads blocks {tapped!r:.60} of {blocks}": not (tapped and are_blocks and len(set(tapped)) == len(tapped)),
        "their vocabularies differ": ours[: len(theirs)] != theirs[: len(ours)],
        f"its mask token {shape.mask_token} is no token": not 0 <= shape.mask_token < shape.vocabulary,
        f"its blocks have over {_MOST_BLOCK_ROWS} tokens": shape.block_rows > _MOST_BLOCK_ROWS,
        "the sizes of its heads do not fit together": shape.heads % shape.kv_heads or shape.head_size % 32,
        "its selector's sizes do not fit": it and (shape.width % it.group or it.shortlist > shape.vocabulary),
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise file.error(f"cannot guess for {target.file.path.name}, because {fault}")
