"""The memory that a model takes, from its file's header. It mirrors what csrc/model and the back ends ask for."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from gguf import GGMLQuantizationType

from pflash import _native
from pflash.models.fp8 import PRECISE, Fp8, e4m3_bytes
from pflash.models.gguf_file import StoredTensor
from pflash.models.loading import HALVES, KvTypes, decoder_weights
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import row_bytes

MIB = 1 << 20
_GRANULE = 2 * MIB  # of a GPU's larger allocations
_SLAB, _EXPANDED, _WIDENED, _BLAS = 64 * MIB, 384 * MIB, 320 * MIB, 32 * MIB
_SHORT_PASS_ROWS = 512


@dataclass(frozen=True)
class Footprint:
    model: ModelFile
    is_gpu: bool
    stop_at: int | None = None  # a drafter has only the blocks before this one
    predicts: bool = False
    fp8: Fp8 = PRECISE

    @cached_property
    def weights(self) -> int:
        """Neighbouring parts of one type share an allocation; vectors are kept as F32."""
        total = 0
        for name, parts in decoder_weights(self.model, self.stop_at, self.predicts).items():
            if len(parts[0].shape) == 1:
                total += sum(4 * part.shape[0] for part in parts)
            else:
                runs = groupby((self._stored(name, part) for part in parts), lambda stored: stored[0])
                total += sum(self._allocated(sum(size for _, size in run)) for _, run in runs)
        return total

    def kv_per_token(self, kv: KvTypes = HALVES) -> int:
        shape, layers = self.model.shape, self._blocks.count(False) + self.predicts
        return (
            layers * shape.kv_heads * sum(row_bytes(GGMLQuantizationType[name.upper()], shape.head_size) for name in kv)
        )

    def page(self, kv: KvTypes = HALVES) -> int:
        """With its share of what a slab of pages wastes."""
        size = max(1, _native.PAGE_TOKENS * self.kv_per_token(kv))
        count = min(64, max(1, _SLAB // size))
        return -(-self._allocated(count * size) // count)

    @property
    def state(self) -> int:
        """One sequence's recurrent state."""
        floats = self.model.shape.width if self.predicts else 0
        if delta := self.model.shape.delta:
            floats += self._blocks.count(True) * (
                (delta.taps - 1) * delta.channels + delta.value_width * delta.key_size
            )
        return self._allocated(4 * floats)

    @property
    def undo(self) -> int:
        """What a stream needs besides, in order to take guesses back."""
        rows = _native.MOST_TENTATIVE_TOKENS * self._blocks.count(True) * self._delta_width * self._activation
        return self.state + 3 * rows

    def workspace(self, chunk: int, kv: KvTypes = HALVES, context: int = 0) -> int:
        shape, delta = self.model.shape, self.model.shape.delta
        projected = max(
            2 * shape.ffn_width, shape.query_width + 2 * shape.kv_heads * shape.head_size, self._delta_width
        )
        mixed = max(shape.heads * shape.head_size, delta.value_width if delta else 0)
        staged = max(shape.width, shape.ffn_width, delta.channels if delta else 0)
        residuals = 4 * shape.width * (chunk * (1 + self.predicts) + 2 * _SHORT_PASS_ROWS)
        logits = 4 * shape.vocabulary * _native.MOST_TENTATIVE_TOKENS if self.stop_at is None else 0
        slabs = min(_SLAB, 64 * self.page(kv)) + (_SLAB if 0 < self.state < _SLAB else 0)  # the last of each pool
        total = chunk * (projected + mixed + staged) * self._activation + residuals + logits + slabs
        if not self.is_gpu:
            return total + chunk * staged * 3 // 2 + (4 * chunk * delta.channels if delta else 0)
        expanded = min(_EXPANDED, 2 * shape.width * projected)
        if self.fp8.prefill:  # a slab also has room for its unscaled sums
            expanded = max(expanded, min(_EXPANDED, (max(shape.width, staged) + 4 * chunk) * projected))
        scan = (chunk // 64 + 1) * delta.value_heads * (16 * 1024 + 512) if delta else 0
        per_head = 4 * shape.head_size * context if kv != HALVES else 0
        widened = max(per_head, min(_WIDENED, per_head * shape.kv_heads))
        return total + max(expanded, scan, widened, 32 * MIB) + _BLAS

    def _stored(self, name: str, part: StoredTensor) -> tuple[str, int]:
        """The type and the size of a part of that matrix, once it is loaded."""
        block, _, role = name.partition(".")
        if name == ("output" if "output.weight" in self.model.tensors else "embedding"):
            in_fp8 = self.fp8.head
        elif role in ("mixer_in", "mixer_out"):
            in_fp8 = self.fp8.linear_attention or block == "next" or not self._blocks[int(block)]
        else:
            in_fp8 = role in ("ffn_in", "ffn_out")
        size = e4m3_bytes(part) if in_fp8 and self.fp8.weights else None
        return ("E4M3", size) if size else (part.type.name, part.data.size)

    @property
    def _blocks(self) -> tuple[bool, ...]:
        return self.model.shape.recurrent[: self.stop_at]

    @property
    def _delta_width(self) -> int:
        delta = self.model.shape.delta
        return delta.channels + delta.value_width + 2 * delta.value_heads if delta else 0

    @property
    def _activation(self) -> int:
        return 2 if self.is_gpu else 4

    def _allocated(self, size: int) -> int:
        return -(-size // _GRANULE) * _GRANULE if self.is_gpu and size > _GRANULE // 2 else size
