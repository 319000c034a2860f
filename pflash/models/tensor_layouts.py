"""Converters store the same weights in several ways. This gives each matrix under its own name, with its scale."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from gguf import GGMLQuantizationType

from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.layers import TensorShapes
from pflash.models.shape import ModelShape

# Rows stacked in this order. A delta net's `attn_qkv` is a tensor of its own, and its block has no `attn_q`.
_STACKS = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}


def plain_tensors(
    file: GgufFile, tensors: Mapping[str, StoredTensor], expected: TensorShapes
) -> dict[str, StoredTensor]:
    """Whatever is not understood stays under its name, for the caller to refuse."""
    plain = dict(tensors)
    for name in tensors:
        if name not in expected:
            _take_in_scale(file, plain, name)
    for name in list(plain):
        _unstack(file, plain, name, expected)
    return plain


def with_multipliers(tensors: dict[str, StoredTensor], shape: ModelShape) -> dict[str, StoredTensor]:
    if (multipliers := shape.multipliers) is None:
        return tensors
    factors = {
        "token_embd": multipliers.embedding,
        "output_norm": 1 / multipliers.logit_divisor / (multipliers.embedding if shape.tied else 1),
        "per_layer_token_embd": (shape.input_width / 2) ** 0.5,
        "per_layer_proj_norm": 0.5**0.5,
    }
    for block, it in shape.attentions.items():
        factors[f"blk.{block}.attn_q{'_norm' * it.head_norms}"] = multipliers.attention * it.head_size**0.5
        factors |= {
            f"blk.{block}.{name}": multipliers.residual for name in ("attn_output", "ffn_down", "ffn_down_exps")
        }
    by_name = {f"{stem}.weight": factor for stem, factor in factors.items()}
    by_name |= {f"blk.{block}.ffn_gate_inp.scale": shape.width**-0.5 for block in range(shape.blocks)}
    return {name: replace(it, scale=it.scale * by_name.get(name, 1)) for name, it in tensors.items()}


def _take_in_scale(file: GgufFile, tensors: dict[str, StoredTensor], name: str) -> None:
    stem, _, ending = name.rpartition(".")
    matrix = tensors.get(f"{stem}.weight")
    if ending not in ("scale", "input_scale") or matrix is None or len(matrix.shape) != 2:
        return
    stored = tensors.pop(name)
    if ending == "input_scale":  # for engines that round activations to the weights' type, which cancels it
        return
    if stored.type != GGMLQuantizationType.F32 or math.prod(stored.shape) != 1:
        raise file.unsupported(f"scale {name}: it is {stored.type.name} of shape {stored.shape}, not one F32 number")
    if not math.isfinite(scale := stored.floats().item()):
        raise file.error(f"damaged: {name} is {scale}")
    tensors[f"{stem}.weight"] = replace(matrix, scale=scale)


def _unstack(file: GgufFile, tensors: dict[str, StoredTensor], name: str, expected: TensorShapes) -> None:
    block = ".".join(name.split(".")[:2]) + "."
    parts = [block + part for part in _STACKS.get(name.removeprefix(block), ())]
    if not parts or not all(part in expected for part in parts):
        return
    if twice := tensors.keys() & parts:
        raise file.error(f"has both {name} and {min(twice)}, which is a part of it")
    whole, ends = tensors.pop(name), list(accumulate(expected[part][0] for part in parts))
    if whole.shape != (shape := (ends[-1], *expected[parts[0]][1:])):
        raise file.error(f"tensor {name} has shape {whole.shape}, but the metadata implies {shape}")
    file.check_type(name, whole)
    for part, begin, end in zip(parts, [0, *ends], ends, strict=False):
        is_matrix = len(shape) == 2
        tensors[part] = whole.rows(begin, end) if is_matrix else StoredTensor.from_floats(whole.floats()[begin:end])
