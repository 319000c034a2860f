import enum
from collections.abc import Mapping
from collections.abc import Sequence as ListOf

import numpy as np
from numpy.typing import ArrayLike, NDArray

GPU_BACKEND: str | None

class NativeError(RuntimeError): ...

class Backend:
    description: str
    free_bytes: int
    peak_bytes: int
    def reset_peak(self) -> None: ...

def cpu_kernel_sets() -> list[str]: ...
def open_cpu(threads: int, kernels: str) -> Backend: ...
def open_gpu(index: int) -> Backend: ...

class Tensor:
    def __init__(self, data: NDArray[np.uint8], type: int, rows: int, columns: int) -> None: ...

class AttentionShape:
    def __init__(
        self, heads: int, kv_heads: int, head_size: int, rotary_size: int, adjacent_pairs: bool, gated: bool
    ) -> None: ...

class DeltaShape:
    def __init__(self, key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int) -> None: ...

class DecoderShape:
    def __init__(
        self,
        vocabulary: int,
        width: int,
        ffn_width: int,
        epsilon: float,
        attention: AttentionShape,
        delta: DeltaShape,
        recurrent: ListOf[bool],
    ) -> None: ...

class Sequence:
    length: int
    def fork(self) -> Sequence: ...
    def spill(self) -> None: ...

class Decoder:
    kv_bytes_per_token: int
    state_bytes_in_use: int
    def __init__(self, backend: Backend, shape: DecoderShape, tensors: Mapping[str, list[Tensor]], /) -> None: ...
    def new_sequence(self) -> Sequence: ...

class Phase(enum.Enum):
    PREFILL = 0
    DECODE = 1

class Feed:
    def __init__(self, sequence: Sequence, tokens: ArrayLike, logit_rows: int = 0) -> None: ...

class Pass:
    def __init__(self, decoder: Decoder, feeds: list[Feed], phase: Phase, /) -> None: ...
    def run_until(self, block: int, /) -> None: ...
    def finish(self) -> NDArray[np.float32]: ...

class TapShape:
    def __init__(self, block: int, key_heads: list[int]) -> None: ...

class Head:
    def __init__(self, drafter: Decoder, taps: list[TapShape], tensors: Mapping[str, list[Tensor]], /) -> None: ...

class Reading:
    def __init__(self, head: Head, key_slots: int, query_slots: int) -> None: ...
    def read(self, feeds: list[Feed], key_slots: ArrayLike, query_slots: ArrayLike, /) -> None: ...
    def mass(self, first_query: int, end_query: int, visible: ArrayLike, /) -> NDArray[np.float32]: ...

class WalkEnd(enum.Enum):
    MANDATORY_EXCEEDS_BUDGET = 0
    BUDGET_REACHED = 1
    CANDIDATES_EXHAUSTED = 2

def walk_budget(
    tokens: ArrayLike, scores: ArrayLike, mandatory: ArrayLike, budget: int, skip_misfits: bool
) -> tuple[list[int], WalkEnd]: ...
