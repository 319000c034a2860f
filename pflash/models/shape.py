"""A model as data: its layers, and the sizes that they share."""

from dataclasses import dataclass

from pflash.models.layers import Attention, DeltaNet, Experts, Layer, NormedNetwork, Roles, TensorShapes

ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class RopeScaling:
    kind: str = "none"  # "linear" slows every pair by the factor, "yarn" only those that are slow already
    factor: float = 1
    gain: float = 1  # multiplies the sine and cosine
    original_context: int = 0
    fast_turns: float = 32  # YaRN leaves a pair alone if it turns this often in the original context,
    slow_turns: float = 1  # and slows it fully if it turns this seldom


@dataclass(frozen=True)
class Multipliers:
    """Granite's and Gemma's. Each is taken into the scales of some tensors, so no kernel knows of them."""

    embedding: float
    residual: float  # on what each mixer and each feed-forward network adds
    attention: float  # in place of 1 / sqrt(head size)
    logit_divisor: float


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]  # of the trunk. At least one attends to all tokens
    rope_base: float
    epsilon: float
    context: int
    tied: bool  # the embedding is also the output matrix
    rope_scaling: RopeScaling = RopeScaling()
    has_rope_divisors: bool = False  # a tensor of them, which is how Llama 3's scaling is stored
    multipliers: Multipliers | None = None
    window_rope_base: float = 10000  # of the layers that have a window, whose RoPE is never scaled
    logit_cap: float = 0  # if not 0, a logit z becomes cap x tanh(z / cap)

    @property
    def blocks(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> dict[int, Attention]:
        return {block: layer.mixer for block, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def attention_blocks(self) -> list[int]:
        """Those that attend to all tokens, with keys of their own."""
        return [block for block, it in self.attentions.items() if not it.window and it.projects != "neither"]

    @property
    def attention(self) -> Attention:
        """The first of those, which RoPE's frequencies and a scoring head follow."""
        return self.attentions[self.attention_blocks[0]]

    @property
    def sliding_attention(self) -> Attention | None:
        return next((it for it in self.attentions.values() if it.window), None)

    @property
    def input_width(self) -> int:
        return self.layers[0].input_width

    @property
    def is_indivisible(self) -> bool:
        """Its later blocks read what the earlier ones left on their device."""
        return self.input_width > 0 or any(it.projects == "neither" for it in self.attentions.values())

    @property
    def input_roles(self) -> Roles:
        """What the layers' own inputs are made from."""
        if not (together := self.input_width * self.blocks):
            return {}
        return {
            "inputs.embedding": {"per_layer_token_embd.weight": (self.vocabulary, together)},
            "inputs.projection": {"per_layer_model_proj.weight": (together, self.width)},
            "inputs.norm": {"per_layer_proj_norm.weight": (self.input_width,)},
        }

    @property
    def delta(self) -> DeltaNet | None:
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)), None)

    @property
    def experts(self) -> Experts | None:
        first = self.layers[0].feed_forward
        return first.experts if isinstance(first, NormedNetwork) else first if isinstance(first, Experts) else None

    @property
    def prediction_layer(self) -> Layer:
        """What a multi-token-prediction block is like, if the file has one."""
        return self.layers[self.attention_blocks[-1]]


def tensor_shapes(shape: ModelShape) -> TensorShapes:
    """Every tensor that a model needs, under its GGUF name."""
    shapes: TensorShapes = {"token_embd.weight": (shape.vocabulary, shape.width), "output_norm.weight": (shape.width,)}
    if not shape.tied:
        shapes["output.weight"] = (shape.vocabulary, shape.width)
    if shape.has_rope_divisors:
        shapes[ROPE_DIVISORS] = (shape.attention.rotary_size // 2,)
    for parts in shape.input_roles.values():
        shapes |= parts
    for block, layer in enumerate(shape.layers):
        shapes |= layer.tensor_shapes(shape.width, block)
    return shapes


def unused_tensors(shape: ModelShape) -> set[str]:
    """Some files have projections for the layers that borrow their keys and values."""
    borrowers = [block for block, it in shape.attentions.items() if it.projects == "neither"]
    return {f"blk.{block}.attn_{name}.weight" for block in borrowers for name in ("k", "v", "k_norm")}
