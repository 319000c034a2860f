"""Reads GGUF files, checking every length against the file's.

The `gguf` package's reader takes seconds over a large vocabulary and does not say where a file is damaged.
"""

import hashlib
import math
import mmap
import os
import struct
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from pflash import _native
from pflash.errors import ModelError
from pflash.models.tensor_types import BLOCK_SIZES, TENSOR_TYPES, TYPE_NUMBERED, TensorType, dequantize, row_bytes
from pflash.runtime.remembered import remembered_hash

T = TypeVar("T")

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_HASHED_PIECE = 32 << 20

_A_PAGE = "it is a web page; download the file itself, or name the model as hf:owner/repo"
_NO_MODELS = {
    b"version https://git-lfs": "it only points to one; run `git lfs pull`",
    b"<!doctype html": _A_PAGE,
    b"<html": _A_PAGE,
}


def unsupported(what: str, supported: Iterable[str] = ()) -> str:
    listed = f"; supported: {names}" if (names := ", ".join(supported)) else ""
    return (
        f"unsupported {what}{listed}. To compress prompts for this model, serve it with another engine and put "
        "luce_server in front of it with --prefill-upstream-base"
    )


@dataclass(frozen=True)
class StoredTensor:
    type: TensorType
    shape: tuple[int, ...]  # NumPy order: a matrix is (outputs, inputs)
    data: NDArray[np.uint8]  # [rows, bytes per row]
    scale: float = 1  # multiplies every value

    @classmethod
    def from_floats(cls, values: NDArray[Any]) -> "StoredTensor":
        floats = np.ascontiguousarray(values, np.float32)
        return cls(GGMLQuantizationType.F32, floats.shape, floats.reshape(-1, floats.shape[-1]).view(np.uint8))

    def rows(self, begin: int, end: int) -> "StoredTensor":
        return replace(self, shape=(end - begin, self.shape[-1]), data=self.data[begin:end])

    def floats(self) -> NDArray[np.float32]:
        """A copy, which stays as it is whatever becomes of the file."""
        return dequantize(self.data, self.type).reshape(self.shape) * np.float32(self.scale)


class _Mapping(mmap.mmap):
    guard: _native.FileGuard  # here, it lives as long as any tensor does


class GgufFile:
    def __init__(self, path: Path, tensors: bool = True) -> None:
        """Without `tensors`, only the metadata is read."""
        self.path = path
        self._position = 0
        self._bytes = self._map()
        if self._bytes[:4] != b"GGUF":
            causes = (cause for opening, cause in _NO_MODELS.items() if self._bytes[: len(opening)].lower() == opening)
            raise self.error(f"not a GGUF file ({next(causes, '`pflash convert` makes one from safetensors')})")
        _, version = self._unpack("4sI")
        if version not in (2, 3):
            raise self.error(f"GGUF version {version} is not supported, only little-endian versions 2 and 3")
        tensor_count, key_count = self._unpack("QQ")
        self.metadata: dict[str, Any] = {self._string(): self._value(*self._unpack("I")) for _ in range(key_count)}
        self.tensors = self._read_tensors(tensor_count) if tensors else {}

    @cached_property
    def identity(self) -> str:
        """A hash of the header and of each tensor's first, middle and last row. Stored files are named after it."""
        digest = hashlib.sha256(self._bytes[: self._position])
        for tensor in self.tensors.values():
            digest.update(tensor.data[[0, len(tensor.data) // 2, -1]].tobytes())
        return digest.hexdigest()

    def override(self, metadata: Mapping[str, Any]) -> None:
        """It then passes for another model, whose stored files are its own."""
        prefix = self.get("general.architecture", str) + "."
        changed = {prefix * key.startswith("rope.") + key: value for key, value in metadata.items()}
        self.metadata |= changed
        self.identity = hashlib.sha256(f"{self.identity} {sorted(changed.items())}".encode()).hexdigest()

    def content_hash(self, cache_dir: Path | None) -> str:
        """Of every byte."""

        def compute() -> str:
            data = np.frombuffer(self._bytes, np.uint8)
            with ThreadPoolExecutor() as pool:
                pieces = (data[at : at + _HASHED_PIECE].data for at in range(0, len(data), _HASHED_PIECE))
                digest = hashlib.sha256(b"".join(pool.map(xxh3_128_digest, pieces)))
            try:
                _native.FileGuard.require_unchanged(data)
            except _native.NativeError as error:
                raise ModelError(str(error)) from None
            return digest.hexdigest()

        return remembered_hash(self.path, self._status, cache_dir and cache_dir / "contents-v1", compute)

    @property
    def modified_ns(self) -> int:
        return self._status.st_mtime_ns

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path}: {problem}")

    def unsupported(self, what: str, supported: Iterable[str] = ()) -> ModelError:
        return self.error(unsupported(what, supported))

    def check_type(self, name: str, tensor: StoredTensor) -> None:
        if tensor.type not in TENSOR_TYPES:
            raise self.unsupported(f"type {tensor.type.name} in tensor {name}", [kind.name for kind in TENSOR_TYPES])

    def check_tensors(self, tensors: Mapping[str, StoredTensor], expected: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in expected.items():
            if (tensor := tensors.get(name)) is None:
                raise self.error(f"tensor {name} is missing")
            if tensor.shape != shape:
                raise self.error(f"tensor {name} has shape {tensor.shape}, but the metadata implies {shape}")
            self.check_type(name, tensor)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A metadata value, which is required unless there is a default."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the metadata has no {key}")
        if not isinstance(value, kind):
            raise self.error(f"{key} must be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def _map(self) -> mmap.mmap:
        try:
            with self.path.open("rb") as file:
                self._status = os.fstat(file.fileno())
                mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
                mapping.guard = _native.FileGuard(np.frombuffer(mapping, np.uint8), file.fileno(), bytes(self.path))
                return mapping
        except FileNotFoundError:
            raise self.error("model file not found (a hub model is written hf:owner/repo)") from None
        except IsADirectoryError:
            raise self.error("is a folder, not a GGUF file (`pflash convert` makes one from a checkpoint)") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        except ValueError:
            raise self.error("the file is empty") from None

    def _advance(self, count: int) -> int:
        start = self._position
        self._position += count
        if self._position > len(self._bytes):
            raise self.error(f"truncated or damaged: the header runs past the file's {len(self._bytes):,} bytes")
        return start

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self._bytes, self._advance(struct.calcsize("<" + layout)))

    def _string(self) -> str:
        (length,) = _LENGTH.unpack_from(self._bytes, self._advance(8))
        start = self._advance(length)
        return self._bytes[start : start + length].decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY or depth > 4:
            raise self.error(f"damaged: unknown kind of metadata value ({kind}) at byte {self._position:,}")
        item_kind, count = self._unpack("IQ")
        if item_kind in _SCALARS:
            item = np.dtype("<" + _SCALARS[item_kind])
            return np.frombuffer(self._bytes, item, count, self._advance(count * item.itemsize)).tolist()
        return [self._value(item_kind, depth + 1) for _ in range(count)]

    def _read_tensors(self, count: int) -> dict[str, StoredTensor]:
        entries: list[tuple[Any, ...]] = []
        for _ in range(count):
            name = self._string()
            (rank,) = self._unpack("I")
            if not 1 <= rank <= 4:
                raise self.error(f"damaged: tensor {name[:80]} has {rank} dimensions")
            entries.append((name, self._unpack(f"{rank}Q")[::-1], *self._unpack("IQ")))
        alignment = self.get("general.alignment", int, 32)
        if alignment <= 0 or alignment % 8:
            raise self.error(f"general.alignment must be a multiple of 8, not {alignment}")
        data_start = -(-self._position // alignment) * alignment

        tensors = {}
        for name, shape, type_number, offset in entries:
            if name in tensors:
                raise self.error(f"damaged: tensor {name} appears twice")
            if offset % alignment:
                raise self.error(f"damaged: tensor {name} is not aligned to {alignment} bytes")
            tensors[name] = self._locate(name, shape, type_number, data_start + offset)
        return tensors

    def _locate(self, name: str, shape: tuple[int, ...], type_number: int, start: int) -> StoredTensor:
        if type_number not in TYPE_NUMBERED:
            raise self.unsupported(f"type number {type_number} in tensor {name}")
        kind = TYPE_NUMBERED[type_number]
        if 0 in shape or shape[-1] % BLOCK_SIZES[kind][0]:
            raise self.error(f"damaged: tensor {name} of shape {shape} does not hold whole {kind.name} blocks")
        rows, width = math.prod(shape[:-1]), row_bytes(kind, shape[-1])
        if start + rows * width > len(self._bytes):
            raise self.error(
                f"truncated: tensor {name} ends at byte {start + rows * width:,}, but the file has {len(self._bytes):,}"
            )
        return StoredTensor(kind, shape, np.frombuffer(self._bytes, np.uint8, rows * width, start).reshape(rows, width))
