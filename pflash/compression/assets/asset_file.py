"""What all assets have in common: a GGUF whose keys and tensors carry a prefix."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from pflash.compression.assets.hashes import file_sha256
from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile
from pflash.models.loading import as_floats
from pflash.models.model_file import ModelFile

T = TypeVar("T")
Floats = NDArray[np.float32]

ORIGINAL_BLOCK = 15
_FINGERPRINT_TOLERANCE = 0.02  # above the rounding of 16-bit floats
_ORIGINAL_KEYS = {"base_model": "Qwen/Qwen3.5-0.8B", "feature_tap": "post_block14_residual_before_block15"}


class AssetKind(NamedTuple):
    architecture: str
    prefix: str
    schema: str  # our own
    file_name: str  # as `pflash train` writes it, and as it is bundled


HEAD = AssetKind("pflash_scoring_head", "scoringhead", "pflash_head_v1", "head.gguf")
SEGMENT_PROBE = AssetKind("segmentprobe", "segmentprobe", "pflash_segment_probe_v1", "segment-probe.gguf")
REQUEST_PROBE = AssetKind("requestprobe", "requestprobe", "pflash_request_probe_v1", "request-probe.gguf")
STAGE2 = AssetKind("requeststage2", "requeststage2", "pflash_request_stage2_v1", "stage2.gguf")
RERANKER = AssetKind("pflash_reranker", "reranker", "pflash_reranker_v1", "reranker.gguf")
JUDGE = AssetKind("pflash_judge", "judge", "pflash_judge_v4", "judge.gguf")


def drafter_signature(drafter: ModelFile) -> str:
    """The same however the model was converted or quantised."""
    shape = drafter.shape
    return f"{shape.architecture}:{shape.width}:{shape.blocks}:{shape.vocabulary}"


def drafter_fingerprint(drafter: ModelFile) -> Floats:
    """Tells models of one shape apart. No conversion quantises a norm's weights."""
    return as_floats(drafter.tensors[f"blk.{drafter.shape.blocks // 2}.attn_norm.weight"])


class AssetContents:
    """The keys and tensors, each checked as it is read."""

    def __init__(self, path: Path, kind: AssetKind) -> None:
        if not path.exists():
            raise ModelError(f"{path}: asset file not found")
        self.file, self._prefix = GgufFile(path), kind.prefix + "."
        if (found := self.file.get("general.architecture", str)) != kind.architecture:
            raise self.file.error(f"general.architecture must be {kind.architecture!r}, not {found!r}")

    def error(self, name: str, problem: str) -> ModelError:
        return self.file.error(f"{self._prefix}{name} {problem}")

    def has(self, name: str) -> bool:
        return self._prefix + name in self.file.metadata or self._prefix + name in self.file.tensors

    def tensor_names(self) -> set[str]:
        return {name.removeprefix(self._prefix) for name in self.file.tensors}

    def get(
        self,
        key: str,
        kind: type[T],
        allowed: str = "",
        check: Callable[[T], object] | None = None,
        default: T | None = None,
    ) -> T:
        value = self.file.get(self._prefix + key, kind, default)
        if check and not check(value):
            raise self.error(key, f"must be {allowed}, not {value!r}")
        return value

    def one_of(self, key: str, *values: T, default: T | None = None) -> T:
        return self.get(key, type(values[0]), " or ".join(map(repr, values)), lambda value: value in values, default)

    def tensor(self, name: str, *shape: int | None, half_allowed: bool = False) -> Floats:
        """`shape` is in NumPy's order, with None for any size. One output may be stored as a vector or as one row."""
        stored = self.file.tensors.get(self._prefix + name)
        if stored is None:
            raise self.error(name, "is missing")
        types = [GGMLQuantizationType.F32, *[GGMLQuantizationType.F16] * half_allowed]
        if stored.type not in types:
            raise self.error(name, f"must be {' or '.join(kind.name for kind in types)}, not {stored.type.name}")
        found = stored.shape[1:] if len(stored.shape) == len(shape) + 1 and stored.shape[0] == 1 else stored.shape
        if len(found) != len(shape) or any(
            size not in (actual, None) for size, actual in zip(shape, found, strict=True)
        ):
            wanted = ", ".join(str(size or "any") for size in reversed(shape))
            raise self.error(name, f"has shape {list(reversed(stored.shape))}, but must have [{wanted}]")
        values = as_floats(stored).reshape(found)
        if not np.isfinite(values).all():
            raise self.error(name, "holds values that are not finite")
        return values


class AssetFile(AssetContents):
    """An asset that is bound to one drafter."""

    def __init__(self, path: Path, kind: AssetKind, drafter: ModelFile, cache_dir: Path | None) -> None:
        super().__init__(path, kind)
        self.drafter, self._own_schema, self._cache_dir = drafter, kind.schema, cache_dir

    def check_schema(self, *originals: str) -> bool:
        """Checks that the file is for this drafter, and returns whether its schema is one of the original ones."""
        if self.one_of("schema", *originals, self._own_schema) == self._own_schema:
            self.one_of("drafter", drafter_signature(self.drafter))
            if not self.fits_weights():
                raise self.error("fingerprint", f"is that of another model with the shape of {self.drafter.file.path}")
            return False
        for key, value in _ORIGINAL_KEYS.items():
            self.one_of(key, value)
        wanted, actual = self.get("runtime_gguf_sha256", str), file_sha256(self.drafter.file.path, self._cache_dir)
        if wanted != actual:
            raise self.error(
                "runtime_gguf_sha256", f"is {wanted}, but the drafter {self.drafter.file.path} has {actual}"
            )
        shape = self.drafter.shape
        if ORIGINAL_BLOCK not in shape.attention_blocks:
            raise self.error("feature_tap", f"needs block {ORIGINAL_BLOCK} of the drafter to be a full-attention block")
        return True

    def fits_weights(self) -> bool:
        if not self.has("fingerprint"):
            return True
        wanted = self.tensor("fingerprint", self.drafter.shape.width)
        distance = np.linalg.norm(drafter_fingerprint(self.drafter) - wanted)
        return bool(distance <= _FINGERPRINT_TOLERANCE * np.linalg.norm(wanted))
