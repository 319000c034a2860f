"""The vision tower of a checkpoint: its shape, and where a projector file's tensors lie in it."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pflash.errors import ModelError
from pflash.models.convert.checkpoint import read_json
from pflash.models.gguf_file import unsupported
from pflash.models.rope import Floats
from pflash.models.vision.families import FAMILIES
from pflash.models.vision.shape import PATCHES, POSITIONS, VisionShape

Json = dict[str, Any]

_MODULES = re.compile(
    r"^(visual|vision_tower|vision_model|vision_embedder|embed_vision|multimodal_embedder|multi_modal_projector"
    r"|connector|encoder)\."
)
_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
# By a tensor's whole name, or by that without its block and its ending.
_NAMES = {
    "qwen3vl_merger": {
        f"{PATCHES}.1": "patch_embed.proj.weight",
        "v.patch_embd": "patch_embed.proj",
        "v.position_embd": "pos_embed",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    },
    "idefics3": _SIGLIP | {"mm.model.fc": "modality_projection.proj"},
    "gemma3": _SIGLIP
    | {"mm.soft_emb_norm": "mm_soft_emb_norm", "mm.input_projection.weight": "mm_input_projection_weight"},
    "gemma4v": {
        POSITIONS: "patch_embedder.position_embedding_table",
        "v.patch_embd": "patch_embedder.input_proj",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
        "mm.input_projection": "embedding_projection",
        "ln1": "input_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
        **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    },
    "gemma4uv": {
        POSITIONS: "pos_embedding",
        "v.patch_embd": "patch_dense",
        "v.patch_norm.1": "patch_ln1",
        "v.patch_norm.2": "patch_ln2",
        "v.patch_norm.3": "pos_norm",
        "mm.input_projection": "embedding_projection",
    },
}


def kind_of(config: Json) -> str | None:
    """Of the tower, if the checkpoint has one that we know."""
    kinds = (kind for kind, family in FAMILIES.items() if config.get("model_type") in family.model_types)
    return next(kinds, None) if config.get("vision_config") else None


def read_vision_shape(folder: Path) -> VisionShape:
    config = read_json(folder / "config.json")
    if not (kind := kind_of(config)):
        known = [name for family in FAMILIES.values() for name in family.model_types]
        problem = unsupported(f"vision tower of {config.get('model_type')!r}", known)
        raise ModelError(f"{folder}: {problem if config.get('vision_config') else 'the model has no vision tower'}")
    processor = read_json(folder / "preprocessor_config.json", required=False)
    processor |= read_json(folder / "processor_config.json", required=False).get("image_processor", {})
    try:
        return _with_colours(_shape(kind, config, processor), processor)
    except KeyError as error:
        raise ModelError(f"{folder}: its configuration has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{folder}: {error}") from None


def short_name(key: str) -> str | None:
    """Without the modules around it, which versions of `transformers` nest differently. None for the text model's."""
    if not _MODULES.match(key):
        return None
    while _MODULES.match(key):
        key = key.partition(".")[2]
    return re.sub(r"^blocks\.", "layers.", key).replace(".linear.", ".")


def vision_source_name(tensor: str, shape: VisionShape) -> str:
    names, (stem, _, ending) = _NAMES[shape.kind], tensor.rpartition(".")
    if stem.startswith("v.blk."):
        _, _, block, role = stem.split(".")
        return f"layers.{block}.{names[role]}.{ending}"
    return names.get(tensor) or f"{names[stem]}.{ending}"


def to_projector_convention(
    tensor: str, size: tuple[int, ...], shape: VisionShape, read: Callable[[tuple[int, ...]], Floats]
) -> Floats:
    """`read` is given the shape that the tensor must have in the checkpoint."""
    family, side = shape.family, shape.patch
    if family.has_frames and tensor.startswith(PATCHES):
        return read((shape.width, 3, 2, side, side))[:, :, int(tensor != PATCHES)]
    if family.has_axis_tables and tensor.startswith((PATCHES, "v.patch_norm.1.")):  # there, colours come last
        values = read((shape.width, 3 * side**2) if tensor == PATCHES else size)
        return values.reshape(-1, side**2, 3).swapaxes(1, 2).reshape(size)
    if tensor == POSITIONS and family.blocks == "none":
        return read((shape.positions, 2, shape.width)).swapaxes(0, 1)
    return read(size) + np.float32(1) if tensor == "mm.soft_emb_norm.weight" else read(size)


def _shape(kind: str, config: Json, processor: Json) -> VisionShape:
    tower, family, output = config["vision_config"], FAMILIES[kind], config["text_config"]["hidden_size"]
    patch, epsilon = tower["patch_size"], tower.get("layer_norm_eps") or tower.get("rms_norm_eps", 1e-6)
    if family.blocks == "none":
        side = patch * tower["pooling_kernel_size"]
        return VisionShape(kind, tower["mm_embed_dim"], 0, 0, 0, side, 1, tower["mm_posemb_size"], output, epsilon)
    activation = tower.get("hidden_act") or tower.get("hidden_activation", "gelu_pytorch_tanh")
    base = (tower.get("rope_parameters") or {}).get("rope_theta", family.rope_base)
    if activation != "gelu_pytorch_tanh" or base != family.rope_base:
        raise ValueError(unsupported(f"variant of {kind}: its activation is {activation}, and its RoPE's base {base}"))
    if family.has_frames:
        blocks, heads, merge = tower["depth"], tower["num_heads"], tower["spatial_merge_size"]
        positions = math.isqrt(tower["num_position_embeddings"])
    elif family.has_axis_tables:
        blocks, heads, merge = tower["num_hidden_layers"], tower["num_attention_heads"], tower["pooling_kernel_size"]
        positions = tower["position_embedding_size"]
    else:
        blocks, heads = tower.get("num_hidden_layers", 12), tower["num_attention_heads"]
        positions = tower["image_size"] // patch
        merge = config.get("scale_factor") or positions // math.isqrt(config.get("mm_tokens_per_image", 256))
    longest = processor.get("size", {}).get("longest_edge", 0) if family.sizing == "tiles" else 0
    return VisionShape(
        kind,
        tower["hidden_size"],
        blocks,
        heads,
        tower.get("intermediate_size", 3072),
        patch,
        merge,
        positions,
        output,
        epsilon,
        most_tiles=max(1, -(-longest // (positions * patch))) if processor.get("do_image_splitting", True) else 1,
        is_bounded=bool(tower.get("use_clipped_linears")),
        is_standardised=bool(tower.get("standardize")),
    )


def _with_colours(shape: VisionShape, processor: Json) -> VisionShape:
    if not processor.get("do_normalize", not shape.family.has_axis_tables):
        return replace(shape, mean=(0, 0, 0), deviation=(1, 1, 1))
    mean, deviation = processor.get("image_mean", shape.mean), processor.get("image_std", shape.deviation)
    return replace(shape, mean=tuple(map(float, mean)), deviation=tuple(map(float, deviation)))
