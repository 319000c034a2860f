"""From a safetensors checkpoint to a GGUF that llama.cpp also loads."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from gguf.quants import quantize
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pflash.errors import ModelError
from pflash.models.architectures import ARCHITECTURES
from pflash.models.convert.checkpoint import read_checkpoint, read_json
from pflash.models.convert.checkpoint_names import Source, source_of, split_name
from pflash.models.convert.encoder_checkpoint import ENCODER_TYPES, EncoderCheckpoint, encoder_source_name
from pflash.models.convert.vision_checkpoint import (
    read_vision_shape,
    short_name,
    to_projector_convention,
    vision_source_name,
)
from pflash.models.convert.writing import write_model
from pflash.models.encoder.shape import POSITIONS, EncoderShape
from pflash.models.layers import DeltaNet
from pflash.models.shape import ModelShape, tensor_shapes, unused_tensors
from pflash.models.tensor_types import TensorType
from pflash.models.vision.shape import VisionShape

CONVERSION_TYPES = ("f16", "bf16", "q8_0", "q4_0")

Floats = NDArray[np.float32]
Places = dict[str, tuple[Path, str]]  # by a tensor's short name, its file and its name there
ValuesOf = Callable[[str, tuple[int, ...]], Floats]  # by a tensor's name and shape in the GGUF


def convert(folder: Path, output: Path, type_name: str, name: str) -> None:
    """Of a checkpoint that reads images, the text model."""
    is_encoder = read_json(folder / "config.json").get("model_type") in ENCODER_TYPES
    _write(_encoder(folder) if is_encoder else _decoder(folder), output, type_name, name)


def convert_projector(folder: Path, output: Path, type_name: str, name: str) -> None:
    _write(_tower(folder), output, type_name, name)


def _write(
    model: tuple[ModelShape | EncoderShape | VisionShape, dict[str, Any], ValuesOf],
    output: Path,
    type_name: str,
    name: str,
) -> None:
    import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16; it can take over a second to load)

    shape, metadata, values_of = model

    def source(tensor: str, size: tuple[int, ...], kind: TensorType) -> NDArray[Any]:
        return quantize(values_of(tensor, size), GGMLQuantizationType(kind))

    kind = GGMLQuantizationType[type_name.upper()]
    general = {"general.name": name, "general.file_type": int(LlamaFileType[f"MOSTLY_{kind.name}"])}
    write_model(output, shape, general | metadata, kind, source)


def _decoder(folder: Path) -> tuple[ModelShape, dict[str, Any], ValuesOf]:
    shape, metadata, computed, query_gain = read_checkpoint(folder)
    places = _find_tensors(folder)
    sources = {tensor: source_of(tensor, shape, places) for tensor in tensor_shapes(shape) if tensor not in computed}
    wanted = {key for source in sources.values() for key in source.keys}
    _require(folder, wanted, places)
    wanted |= {source_of(tensor, shape, places).keys[0] for tensor in unused_tensors(shape)}
    if unknown := {key for key in places.keys() - wanted if key.startswith("layers.") and "rotary_emb" not in key}:
        raise ModelError(f"{folder}: unsupported variant of {shape.architecture}: it has a tensor {min(unknown)}")

    def values_of(tensor: str, size: tuple[int, ...]) -> Floats:
        if tensor in computed:
            return computed[tensor]
        role = split_name(tensor)[1]
        values = _to_gguf_convention(role, _read_source(sources[tensor], places, size), shape)
        return values * np.float32(query_gain) if role == "attn_q_norm" else values

    return shape, metadata, values_of


def _encoder(folder: Path) -> tuple[EncoderShape, dict[str, Any], ValuesOf]:
    checkpoint = EncoderCheckpoint.read(folder)
    places = _find_tensors(folder)
    _require(folder, set(map(encoder_source_name, checkpoint.shape.tensor_shapes())), places)

    def values_of(tensor: str, size: tuple[int, ...]) -> Floats:
        unused = checkpoint.unused_positions if tensor == POSITIONS else 0
        return _read_tensor(*places[encoder_source_name(tensor)], (size[0] + unused, *size[1:]))[unused:]

    return checkpoint.shape, checkpoint.vocabulary.metadata(), values_of


def _tower(folder: Path) -> tuple[VisionShape, dict[str, Any], ValuesOf]:
    shape = read_vision_shape(folder)
    places = {name: place for key, place in _find_tensors(folder).items() if (name := short_name(key))}
    wanted = {vision_source_name(tensor, shape) for tensor in shape.tensor_shapes()}
    _require(folder, wanted, places)
    if unknown := {key for key in places.keys() - wanted if key.startswith(("layers.", "deepstack"))}:
        raise ModelError(f"{folder}: unsupported variant of {shape.kind}: it has a tensor {places[min(unknown)][1]}")

    def values_of(tensor: str, size: tuple[int, ...]) -> Floats:
        read = partial(_read_tensor, *places[vision_source_name(tensor, shape)])
        return np.ascontiguousarray(to_projector_convention(tensor, size, shape, read))

    return shape, {}, values_of


def _read_source(source: Source, places: Places, size: tuple[int, ...]) -> Floats:
    if len(source.keys) > 1:
        return np.stack([_read_tensor(*places[key], size[1:]) for key in source.keys])
    if source.half is None:
        return _read_tensor(*places[source.keys[0]], size)
    both = _read_tensor(*places[source.keys[0]], (size[0], 2 * size[1], size[2]))
    return np.ascontiguousarray(np.split(both, 2, axis=1)[source.half])


def _read_tensor(path: Path, key: str, size: tuple[int, ...]) -> Floats:
    with safe_open(path, "numpy") as file:
        values: Floats = file.get_tensor(key).astype(np.float32)
    if [n for n in values.shape if n != 1] != [n for n in size if n != 1]:
        raise ModelError(f"{path}: tensor {key} has shape {values.shape}, but config.json implies {size}")
    return values.reshape(size)


def _find_tensors(folder: Path) -> Places:
    places: Places = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "numpy") as file:
                keys = file.keys()
        except SafetensorError as error:
            raise ModelError(f"{path} is truncated or damaged: {error}") from None
        places |= {
            re.sub(r"^(model\.|language_model\.|text_model\.|bert\.|roberta\.)+", "", key): (path, key) for key in keys
        }
    if not places:
        raise ModelError(f"{folder} has no model*.safetensors files")
    return places


def _require(folder: Path, wanted: set[str], places: Places) -> None:
    if missing := wanted - places.keys():
        raise ModelError(f"{folder}: the checkpoint has no tensor {min(missing)}")


def _to_gguf_convention(role: str, values: Floats, shape: ModelShape) -> Floats:
    if role in ("attn_q", "attn_k") and shape.attention.adjacent_pairs:
        # RoPE turns adjacent rows here, and the two halves of a head in the checkpoint.
        return values.reshape(-1, 2, shape.attention.head_size // 2, shape.width).swapaxes(1, 2).reshape(values.shape)
    if role.endswith("norm"):
        is_centred = ARCHITECTURES[shape.architecture].centred_norms and role != "ssm_norm"
        return values + np.float32(1) if is_centred else values
    if (delta := shape.delta) is None:
        return values
    if role in ("attn_qkv", "ssm_conv1d"):
        first_value = delta.channels - delta.value_width
        return np.concatenate([values[:first_value], _tile_value_heads(values[first_value:], delta)])
    if role == "ssm_out":
        return np.ascontiguousarray(_tile_value_heads(values.T, delta).T)
    if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return _tile_value_heads(-np.exp(values) if role == "ssm_a" else values, delta)
    return values


def _tile_value_heads(values: Floats, delta: DeltaNet) -> Floats:
    """A checkpoint lists a key head's value heads together; GGUF cycles through the key heads."""
    return (
        values.reshape(delta.key_heads, delta.value_heads // delta.key_heads, -1).swapaxes(0, 1).reshape(values.shape)
    )
