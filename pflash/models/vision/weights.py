"""Hands a projector file's tensors to the native tower, under the names in csrc/model/tower.h."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import ArrayLike

from pflash import _native
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.tensor_types import row_bytes
from pflash.models.vision.shape import BOUNDS, PATCHES, POSITIONS, PROJECTION, VisionShape, own_tensors

Tensors = Mapping[str, StoredTensor]
Weights = dict[str, list[StoredTensor]]

_COLUMN_STEP = 32  # a GPU multiplies whole groups
_TORCH_EPSILON = 1e-5  # of a layer norm that is given none


def checked_tensors(file: GgufFile, shape: VisionShape) -> Tensors:
    tensors = {name: file.tensors[name] for name in own_tensors(file)}
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down and down.shape == (shape.ffn_width, shape.width) and shape.ffn_width != shape.width:
        # Early files of SmolVLM and Gemma 3 have each of the two under the other's name.
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors = {".".join(other.get(word, word) for word in name.split(".")): it for name, it in tensors.items()}
    file.check_tensors(tensors, expected := shape.tensor_shapes())
    for name in sorted(tensors.keys() - expected.keys()):
        file.check_type(name, tensors[name])
        if not name.endswith(".out_scale.weight") or np.any(tensors[name].floats() != 1):
            raise file.unsupported(f"variant of {shape.kind}: it has a tensor {name}")
    return tensors


def native_shape(shape: VisionShape) -> _native.TowerShape:
    family = shape.family
    is_gemma = family.blocks == "gemma"
    sizes = shape.width, shape.blocks, shape.heads, _padded_ffn_width(shape), shape.epsilon
    blocks = _native.BlocksShape(*sizes, _native.Activation.TANH_GELU, False, not is_gemma, is_gemma)
    epsilon = shape.epsilon if shape.blocks else _TORCH_EPSILON
    return _native.TowerShape(blocks, shape.patch, shape.merge, family.pools, is_gemma, epsilon, shape.output_width)


def tower_weights(shape: VisionShape, tensors: Tensors, longest_side: int) -> Weights:
    """Of tables for rows and columns, it takes the first `longest_side` positions."""
    weights = _input_weights(shape, tensors) | _head_weights(shape, tensors)
    table = tensors[POSITIONS]
    starts = (0, shape.positions)
    weights["positions"] = [table.rows(at, at + longest_side) for at in starts] if len(table.shape) == 3 else [table]
    if base := shape.family.rope_base:
        pairs = shape.width // shape.heads // 4
        weights["frequencies"] = _floats(base ** (-np.arange(pairs) / pairs))
    # A norm is named after what it follows.
    norms = [f"v.blk.{block}.{name}" for block in range(shape.blocks) for name in ("ln1", "ln2")] + ["v.post_ln"]
    roles = ["embedding"] + [f"{block}.{half}" for block in range(shape.blocks) for half in ("mixer", "ffn")]
    for role, name in zip(roles, norms, strict=True):
        weights |= _norm(f"{role}_norm", name, tensors)
    for block in range(shape.blocks):
        prefix = f"v.blk.{block}."
        own = {name.removeprefix(prefix): it for name, it in tensors.items() if name.startswith(prefix)}
        weights |= {f"{block}.{role}": parts for role, parts in _block_weights(shape, own).items()}
    return weights


def _input_weights(shape: VisionShape, tensors: Tensors) -> Weights:
    factors, offsets = 1 / 255 / np.array(shape.deviation), -np.divide(shape.mean, shape.deviation)
    if shape.family.blocks == "gemma":
        factors, offsets = 2 * factors, 2 * offsets - 1
    weights = {"colour_maps": _floats([factors, offsets])} | _layer("patch", ["v.patch_embd"], tensors)
    if shape.blocks:
        frames = (tensors[name].floats().reshape(shape.width, -1) for name in tensors if name.startswith(PATCHES))
        weights["patch"] = _floats(np.sum(list(frames), 0))
    weights["patch"] = [_widened(weights["patch"][0])]
    for number, role in enumerate(("pixel_norm", "patch_norm", "embedding_norm"), 1):
        weights |= _norm(role, f"v.patch_norm.{number}", tensors)
    return weights


def _block_weights(shape: VisionShape, tensors: Tensors) -> Weights:
    matrices = {
        "mixer_in": ["attn_qkv", "attn_q", "attn_k", "attn_v"],
        "mixer_out": ["attn_out"],
        "ffn_in": ["ffn_gate", "ffn_up"],
        "ffn_out": ["ffn_down"],
    }
    weights: Weights = {}
    for role, names in matrices.items():
        weights |= _layer(role, names, tensors)
    if spare := _padded_ffn_width(shape) - shape.ffn_width:
        for role in weights.keys() & {"ffn_in", "ffn_in_bias"}:
            zeros = _half_zeros(spare, shape.width if role == "ffn_in" else 1)
            weights[role] = [each for part in weights[role] for each in (part, zeros)]
        weights["ffn_out"] = [_widened(weights["ffn_out"][0])]
    if shape.family.blocks == "gemma":
        queries, keys = (tensors[f"attn_{name}_norm.weight"].floats() for name in "qk")
        # The kernels divide logits by the root of the head size, which Gemma does not.
        weights["head_norms"] = _floats([queries * math.sqrt(len(queries)), keys, np.ones_like(keys)])
        weights["mixer_result_norm"] = [tensors["attn_post_norm.weight"]]
        weights["ffn_result_norm"] = [tensors["ffn_post_norm.weight"]]
    return weights


def _head_weights(shape: VisionShape, tensors: Tensors) -> Weights:
    weights = _layer("hidden", ["mm.0"], tensors)
    weights |= _layer("output", ["mm.model.fc", "mm.2", "mm.input_projection"], tensors)
    if shape.family.head == "scaled mean":
        weights["output"] = _floats(tensors[PROJECTION].floats().T)
        weights |= _norm("pooled_norm", "mm.soft_emb_norm", tensors)
    if shape.family.head == "mean":
        weights |= {"pooled_norm": _floats(np.ones(shape.width)), "pooled_norm_bias": _floats(np.zeros(shape.width))}
    if shape.family.blocks == "gemma":
        scales = tensors["v.std_scale"].floats() if shape.is_standardised else np.ones(shape.width)
        weights["pooled_factors"] = _floats(math.sqrt(shape.width) * scales)
        if shape.is_standardised:
            weights["pooled_offsets"] = _floats(-tensors["v.std_bias"].floats() * scales)
    return weights


def _layer(role: str, names: list[str], tensors: Tensors) -> Weights:
    """Those of the names that the file has, stacked."""
    found = {
        role: [tensors[f"{name}.weight"] for name in names if f"{name}.weight" in tensors],
        f"{role}_bias": [tensors[f"{name}.bias"] for name in names if f"{name}.bias" in tensors],
        f"{role}_bounds": [
            StoredTensor.from_floats(np.concatenate([tensors[f"{name}.{bound}"].floats() for bound in BOUNDS]))
            for name in names
            if f"{name}.{BOUNDS[0]}" in tensors
        ],
    }
    return {name: parts for name, parts in found.items() if parts}


def _norm(role: str, name: str, tensors: Tensors) -> Weights:
    found = _layer(role, [name], tensors)
    return found and {f"{role}_bias": _floats(np.zeros(found[role][0].shape))} | found


def _padded_ffn_width(shape: VisionShape) -> int:
    return shape.ffn_width + (0 if shape.is_bounded else -shape.ffn_width % _COLUMN_STEP)


def _widened(matrix: StoredTensor) -> StoredTensor:
    """With columns of zeros. Only a matrix of floats can need any."""
    rows, columns = matrix.shape
    if not (spare := -columns % _COLUMN_STEP):
        return matrix
    data = np.pad(matrix.data, ((0, 0), (0, row_bytes(matrix.type, spare))))
    return replace(matrix, shape=(rows, columns + spare), data=data)


def _half_zeros(rows: int, columns: int) -> StoredTensor:
    return StoredTensor(GGMLQuantizationType.F16, (rows, columns), np.zeros((rows, columns), np.float16).view(np.uint8))


def _floats(values: ArrayLike) -> list[StoredTensor]:
    return [StoredTensor.from_floats(np.asarray(values))]
