"""Writes a model as GGUF, a few tensors at a time."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from pflash.errors import ModelError
from pflash.models.block_draft import DraftShape
from pflash.models.encoder.shape import POSITIONS, TOKEN_TYPES, EncoderShape
from pflash.models.shape import ModelShape, tensor_shapes
from pflash.models.shape_metadata import shape_metadata
from pflash.models.tensor_types import BLOCK_SIZES, TensorType, row_bytes
from pflash.models.vision.shape import PATCHES, PROJECTION, VisionShape
from pflash.runtime.devices import physical_cores

# Given a tensor's name, shape and type, returns its bytes in any dtype. Called from several threads.
TensorSource = Callable[[str, tuple[int, ...], TensorType], NDArray[Any]]

_MOST_THREADS = 8
_VALUE_TYPES: dict[type, GGUFValueType] = {int: GGUFValueType.UINT32, bytes: GGUFValueType.ARRAY}


def write_model(
    path: Path,
    shape: ModelShape | EncoderShape | VisionShape | DraftShape,
    metadata: Mapping[str, Any],
    kind: TensorType,
    source: TensorSource,
) -> None:
    """`path` is replaced only once the whole file is written."""
    if not path.parent.is_dir() or path.is_dir():
        raise ModelError(
            f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist")
        )
    if isinstance(shape, ModelShape):
        sizes, tensors = shape_metadata(shape), tensor_shapes(shape)
    else:
        sizes, tensors = shape.metadata(), shape.tensor_shapes()
    plan = [(name, size, _storage_type(name, size, kind)) for name, size in tensors.items()]
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    writer = GGUFWriter(partial, shape.architecture)
    for key, value in {"general.quantization_version": 2, **sizes, **metadata}.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value))
    for name, size, stored_as in plan:
        byte_count = math.prod(size[:-1]) * row_bytes(stored_as, size[-1])
        writer.add_tensor_info(
            name, size, np.dtype(np.float32), byte_count, raw_dtype=cast(GGMLQuantizationType, stored_as)
        )

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        console = Console(stderr=True)
        for data in track(_made_ahead(source, plan), f"writing {path.name}", total=len(plan), console=console):
            writer.write_tensor_data(data)
        writer.close()
        partial.replace(path)
    finally:
        writer.close()
        partial.unlink(missing_ok=True)


def _storage_type(name: str, size: tuple[int, ...], wanted: TensorType) -> TensorType:
    if len(size) == 1 or name.endswith(
        ("ssm_conv1d.weight", "conv_base", "ffn_gate_inp.weight", POSITIONS, TOKEN_TYPES)
    ):
        return GGMLQuantizationType.F32
    if name.startswith((PATCHES, PROJECTION)):  # llama.cpp convolves with the one, and may transpose the other
        return GGMLQuantizationType.F16
    return wanted if size[-1] % BLOCK_SIZES[wanted][0] == 0 else GGMLQuantizationType.F16


def _made_ahead(
    source: TensorSource, plan: Iterable[tuple[str, tuple[int, ...], TensorType]]
) -> Iterator[NDArray[Any]]:
    threads = min(physical_cores(), _MOST_THREADS)
    pending: deque[Future[NDArray[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for tensor in plan:
            pending.append(pool.submit(source, *tensor))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
