import enum
from collections.abc import Mapping
from collections.abc import Sequence as ListOf

import numpy as np
from numpy.typing import ArrayLike, NDArray

GPU_BACKEND: str | None
PAGE_TOKENS: int

class NativeError(RuntimeError): ...

class Use(enum.Enum):
    WEIGHTS = 0
    KV = 1
    STATE = 2
    WORKSPACE = 3
    READINGS = 4

class CardMemory:
    free: int
    total: int
    is_integrated: bool

class Backend:
    description: str
    card_memory: CardMemory | None
    multiplies_fp8: bool
    used_bytes: int
    pinned_bytes: int
    peak_bytes: int
    def peak_bytes_for(self, use: Use, /) -> int: ...
    def prefer_integers(self, prefers: bool, /) -> None: ...
    def time_long_product(self) -> float: ...
    def set_limit(self, limit: int, /) -> None: ...
    def reset_peak(self) -> None: ...

def cpu_kernel_sets() -> list[str]: ...
def open_cpu(threads: int, kernels: str) -> Backend: ...
def self_test(
    backend: Backend, is_short: bool, with_fp8: bool, with_experts: bool, with_integers: bool, /
) -> tuple[int, list[str]]: ...
def gpu_count() -> int: ...
def open_gpu(index: int, kernels: str) -> Backend: ...
def open_counting(kind: str, portable: bool) -> Backend: ...

class FileGuard:
    def __init__(self, mapping: NDArray[np.uint8], descriptor: int, path: bytes, /) -> None: ...
    @staticmethod
    def require_unchanged(data: NDArray[np.uint8], /) -> None: ...

class Tensor:
    def __init__(self, data: NDArray[np.uint8], type: int, rows: int, columns: int, scale: float = 1) -> None: ...

class Projects(enum.Enum):
    KEYS_AND_VALUES = 0
    KEYS = 1
    NEITHER = 2

class AttentionShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        rotary_size: int,
        adjacent_pairs: bool,
        gated: bool,
        rotary_gain: float,
        window: int,
        projects: Projects,
        norms_values: bool,
        sees_ahead: bool,
    ) -> None: ...

class DeltaShape:
    def __init__(self, key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int) -> None: ...

class KvType(enum.Enum):
    F16 = 1
    BF16 = 30
    Q8_0 = 8
    Q4_0 = 2

class ScaleRule(enum.Enum):
    AMAX = 0
    POW2 = 1
    BEST = 2

class Fp8Switches:
    def __init__(self, prefill: bool, weights: bool, head: bool, linear_attention: bool, rule: ScaleRule) -> None: ...

class ExpertShape:
    def __init__(self, count: int, chosen: int, hidden: int, shared_hidden: int) -> None: ...

class NormedNetworkShape:
    def __init__(self, hidden: int, experts: ExpertShape | None) -> None: ...

class LayerShape:
    def __init__(
        self, mixer: AttentionShape | DeltaShape, feed_forward: int | ExpertShape | NormedNetworkShape
    ) -> None: ...

class DraftShape:
    def __init__(
        self,
        taps: list[int],
        layers: list[AttentionShape],
        hidden: int,
        block_rows: int,
        mask_token: int,
        mixing_taps: int,
        mixing_group: int,
        rank: int,
        shortlist: int,
        epsilon: float,
        features_epsilon: float,
        /,
    ) -> None: ...

class DecoderShape:
    def __init__(
        self,
        vocabulary: int,
        width: int,
        epsilon: float,
        layers: ListOf[LayerShape],
        loaded_layers: int,
        predictor: LayerShape | None,
        key_type: KvType,
        value_type: KvType,
        fp8: Fp8Switches,
        logit_cap: float,
        input_width: int,
        draft: DraftShape | None,
    ) -> None: ...

class Sequence:
    length: int
    block_count: int
    lags: dict[int, int]
    is_on_host: bool
    has_state_on_device: bool
    def fork(self) -> Sequence: ...
    def prefix(self, length: int, /) -> Sequence: ...
    def spill(self, pinned: bool = False, pages_too: bool = False, most_bytes: int = ...) -> bool: ...
    def bring_back(self, most_bytes: int, /) -> bool: ...
    def block_bytes(self, block: int, /) -> int: ...
    def read_block(self, block: int, start: int, into: NDArray[np.uint8]) -> None: ...
    def start_restoring(self, length: int, /) -> None: ...
    def write_block(self, block: int, start: int, data: NDArray[np.uint8], /) -> None: ...

def bytes_held(sequences: list[Sequence], /) -> int: ...

class Placement:
    def __init__(
        self, backends: list[Backend], starts: list[int] = ..., host: Backend | None = None, host_blocks: int = 0
    ) -> None: ...

class Decoder:
    stage_ends: list[int]
    kv_bytes_per_token: int
    recurrent_bytes: int
    state_bytes_in_use: int
    pages_in_use: int
    states_in_use: int
    predicts: bool
    def __init__(self, placement: Placement, shape: DecoderShape, tensors: Mapping[str, list[Tensor]], /) -> None: ...
    def synchronize(self) -> None: ...
    def new_sequence(self) -> Sequence: ...
    def park(self) -> None: ...
    def unpark(self) -> None: ...
    def predict(self, leads: list[tuple[Sequence, int]], count: int, /) -> list[list[int]]: ...

class Phase(enum.Enum):
    PREFILL = 0
    DECODE = 1

class Embeddings:
    def __init__(self, backend: Backend, values: ArrayLike, /) -> None: ...
    def read(self) -> NDArray[np.float32]: ...

class Insert:
    embeddings: Embeddings
    position: int
    rows: int
    def __init__(
        self,
        embeddings: Embeddings,
        first_row: int,
        rows: int,
        position: int,
        placeholder: int,
        columns: int = 0,
        is_two_way: bool = False,
    ) -> None: ...

class Feed:
    def __init__(
        self,
        sequence: Sequence,
        tokens: ArrayLike,
        logit_rows: int = 0,
        tentative: bool = False,
        inserts: list[Insert] = ...,
    ) -> None: ...

NO_TOKEN: int

class DrawRule:
    def __init__(
        self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, position: int
    ) -> None: ...

class DrawOrder:
    def __init__(self, rule: DrawRule, /) -> None: ...
    def allow(self, bits: ArrayLike, /) -> None: ...
    def change(self, tokens: ArrayLike, bias_ratio_penalty: ArrayLike, /) -> None: ...
    def draw(self, logits: ArrayLike, /) -> int: ...

class Drawing:
    def tokens(self) -> list[int]: ...

class DeviceLogits:
    def draw(self, rows: list[int], orders: list[DrawOrder], /) -> Drawing: ...
    def best(self) -> list[int]: ...
    def row(self, index: int, /) -> NDArray[np.float32]: ...

class Pass:
    def __init__(self, decoder: Decoder, feeds: list[Feed], phase: Phase, leader: Pass | None = None) -> None: ...
    def take_tokens(self, drawing: Drawing, /) -> None: ...
    def start_until(self, block: int, /) -> None: ...
    def run_until(self, block: int, /) -> None: ...
    def finish(self) -> NDArray[np.float32]: ...
    def keep(self, counts: dict[int, int], /) -> None: ...
    def finish_on_device(self) -> DeviceLogits: ...

class Activation(enum.Enum):
    GELU = 1
    TANH_GELU = 2

class Pooling(enum.Enum):
    MEAN = 0
    FIRST = 1

class BlocksShape:
    def __init__(
        self,
        width: int,
        blocks: int,
        heads: int,
        ffn_width: int,
        epsilon: float,
        activation: Activation,
        post_norm: bool,
        centred_norms: bool = True,
        is_gated: bool = False,
    ) -> None: ...

class TowerShape:
    def __init__(
        self,
        blocks: BlocksShape,
        patch_side: int,
        merge: int,
        pools: bool,
        turns_by_halves: bool,
        input_epsilon: float,
        output_width: int,
    ) -> None: ...

class Tower:
    def __init__(self, backend: Backend, shape: TowerShape, tensors: dict[str, list[Tensor]], /) -> None: ...

class TowerPass:
    def __init__(self, tower: Tower, pixels: ArrayLike, indices: ArrayLike, weights: ArrayLike, /) -> None: ...
    def advance(self) -> bool: ...
    def finish(self) -> Embeddings: ...

class EncoderShape:
    def __init__(self, vocabulary: int, positions: int, blocks: BlocksShape, pooling: Pooling) -> None: ...

class Encoder:
    def __init__(self, backend: Backend, shape: EncoderShape, tensors: Mapping[str, list[Tensor]], /) -> None: ...
    def embed(self, tokens: ArrayLike, lengths: ArrayLike, first: int, end: int, /) -> NDArray[np.float32]: ...

class TapShape:
    def __init__(self, block: int, key_heads: list[int]) -> None: ...

class ProbeShape:
    def __init__(self, hidden: int, outputs: int, epsilon: float, exact_gelu: bool) -> None: ...

class HeadShape:
    def __init__(self, taps: list[TapShape], probes: list[ProbeShape], rotary: bool) -> None: ...

class Head:
    drafter: Decoder
    def __init__(self, drafter: Decoder, shape: HeadShape, tensors: Mapping[str, list[Tensor]], /) -> None: ...
    def release_scratch(self) -> None: ...

class ReadingPass:
    def __init__(self, reading: Reading, feeds: list[Feed], keys: ArrayLike, queries: ArrayLike, /) -> None: ...
    def advance(self) -> bool: ...

class Reading:
    def __init__(self, head: Head, key_slots: int, query_slots: int, keeps_features: bool) -> None: ...
    def read(self, feeds: list[Feed], key_slots: ArrayLike, query_slots: ArrayLike, /) -> None: ...
    def spill(self, pinned: bool, /) -> None: ...
    def copy_keys(self, source: Reading, from_slot: int, to_slot: int, count: int, /) -> None: ...
    def copy_queries(self, source: Reading, from_slot: int, to_slot: int, count: int, /) -> None: ...
    def mass(self, first_query: int, end_query: int, visible: ArrayLike, /) -> NDArray[np.float32]: ...
    def mass_of_rows(self, rows: ArrayLike, visible: ArrayLike, per_head: bool, /) -> NDArray[np.float32]: ...
    def peak_mass(self, first_query: int, end_query: int, last_key: int, /) -> NDArray[np.float32]: ...
    def probe_values(self, probe: int, /) -> NDArray[np.float32]: ...
    def features(self, begin: int, end: int, /) -> NDArray[np.float32]: ...

class WalkEnd(enum.Enum):
    MANDATORY_EXCEEDS_BUDGET = 0
    BUDGET_REACHED = 1
    CANDIDATES_EXHAUSTED = 2
    TOP_P_REACHED = 3
    TOP_K_REACHED = 4

def walk_budget(
    tokens: ArrayLike,
    scores: ArrayLike,
    mandatory: ArrayLike,
    budget: int,
    skip_misfits: bool,
    gap_tokens: int = 0,
    top_p: float = 0,
    top_k: int = 0,
) -> tuple[list[int], WalkEnd]: ...

RESAMPLE_BITS: int

def resample(
    old: NDArray[np.uint8], firsts: ArrayLike, weights: ArrayLike, new: NDArray[np.uint8], threads: int
) -> None: ...

_Numbers = NDArray[np.int64]

def number_ranges(data: NDArray[np.integer], begins: ArrayLike, ends: ArrayLike) -> tuple[_Numbers, _Numbers]: ...
def count_postings(terms: ArrayLike, segment_starts: ArrayLike, count: int) -> tuple[_Numbers, _Numbers, _Numbers]: ...
def spell_words(text: NDArray[np.uint32], kinds: bytes) -> tuple[_Numbers, _Numbers]: ...
def find_words(
    text: NDArray[np.uint32], classes: bytes, lower_case: NDArray[np.uint16]
) -> tuple[_Numbers, _Numbers, _Numbers, NDArray[np.uint64]]: ...
def find_lines(text: NDArray[np.uint32]) -> tuple[_Numbers, _Numbers, _Numbers, _Numbers]: ...
def sentence_ends(text: bytes, at_any_line: bool) -> _Numbers: ...
def lines_or_sentences(text: bytes, longest: int) -> tuple[_Numbers, _Numbers]: ...

class WordLookup:
    @property
    def groups(self) -> list[str]: ...

class WordTokens:
    def __init__(self, after_letter: bytes, after_digit: bytes) -> None: ...
    def look_up(self, texts: list[bytes]) -> WordLookup: ...
    def finish(
        self, lookup: WordLookup, tokens: ArrayLike, ends: ArrayLike, lengths: ArrayLike
    ) -> tuple[NDArray[np.int32], _Numbers]: ...
    def memory(self) -> int: ...
