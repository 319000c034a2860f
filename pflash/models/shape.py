"""The supported architectures as data: a model's sizes, and the tensors that follow from them."""

from dataclasses import dataclass

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen35")
ROPE_DIVISORS = "rope_freqs.weight"
TensorShapes = dict[str, tuple[int, ...]]  # NumPy order


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int = 128
    value_size: int = 128
    taps: int = 4

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width


@dataclass(frozen=True)
class RopeScaling:
    kind: str = "none"  # "linear" slows every pair by the factor, "yarn" only those that are slow already
    factor: float = 1
    gain: float = 1  # multiplies the sine and cosine
    original_context: int = 0
    fast_turns: float = 32  # YaRN leaves a pair alone if it turns this often in the original context,
    slow_turns: float = 1  # and slows it fully if it turns this seldom


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    vocabulary: int
    width: int
    ffn_width: int
    recurrent: tuple[bool, ...]  # per block of the trunk: delta net, or attention
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    rope_base: float
    epsilon: float
    context: int
    tied: bool  # the embedding is also the output matrix
    delta: DeltaShape | None = None
    rope_scaling: RopeScaling = RopeScaling()
    has_rope_divisors: bool = False  # a tensor of them, which is how Llama 3's scaling is stored

    @property
    def blocks(self) -> int:
        return len(self.recurrent)

    @property
    def gated(self) -> bool:
        """Whether each query is followed by its output gate."""
        return self.architecture == "qwen35"

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size * (2 if self.gated else 1)

    @property
    def ffn_norm_name(self) -> str:
        return "post_attention_norm" if self.architecture == "qwen35" else "ffn_norm"


def hybrid_blocks(count: int, attention_interval: int) -> tuple[bool, ...]:
    return tuple((block + 1) % attention_interval != 0 for block in range(count))


def tensor_shapes(shape: ModelShape) -> TensorShapes:
    """Every tensor that a model needs, under its GGUF name."""
    shapes: TensorShapes = {"token_embd.weight": (shape.vocabulary, shape.width), "output_norm.weight": (shape.width,)}
    if not shape.tied:
        shapes["output.weight"] = (shape.vocabulary, shape.width)
    if shape.has_rope_divisors:
        shapes[ROPE_DIVISORS] = (shape.rotary_size // 2,)
    for block, recurrent in enumerate(shape.recurrent):
        mixer = _delta_net(shape, shape.delta) if recurrent and shape.delta else _attention(shape)
        in_block = {
            "attn_norm.weight": (shape.width,),
            **mixer,
            f"{shape.ffn_norm_name}.weight": (shape.width,),
            "ffn_gate.weight": (shape.ffn_width, shape.width),
            "ffn_up.weight": (shape.ffn_width, shape.width),
            "ffn_down.weight": (shape.width, shape.ffn_width),
        }
        shapes |= {f"blk.{block}.{name}": size for name, size in in_block.items()}
    return shapes


def _attention(shape: ModelShape) -> TensorShapes:
    kv_width = shape.kv_heads * shape.head_size
    outputs = {"attn_q": shape.query_width, "attn_k": kv_width, "attn_v": kv_width}
    shapes: TensorShapes = {f"{name}.weight": (rows, shape.width) for name, rows in outputs.items()}
    shapes["attn_output.weight"] = (shape.width, shape.heads * shape.head_size)
    if shape.architecture == "qwen2":
        shapes |= {f"{name}.bias": (rows,) for name, rows in outputs.items()}
    if shape.architecture in ("qwen3", "qwen35"):
        shapes |= {"attn_q_norm.weight": (shape.head_size,), "attn_k_norm.weight": (shape.head_size,)}
    return shapes


def _delta_net(shape: ModelShape, delta: DeltaShape) -> TensorShapes:
    return {
        "attn_qkv.weight": (delta.channels, shape.width),
        "attn_gate.weight": (delta.value_width, shape.width),
        "ssm_beta.weight": (delta.value_heads, shape.width),
        "ssm_alpha.weight": (delta.value_heads, shape.width),
        "ssm_conv1d.weight": (delta.channels, delta.taps),
        "ssm_a": (delta.value_heads,),
        "ssm_dt.bias": (delta.value_heads,),
        "ssm_norm.weight": (delta.value_size,),
        "ssm_out.weight": (shape.width, delta.value_width),
    }
