"""The table of architectures. A row turns the sizes in a file or checkpoint into layers, which other code reads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from pflash.models.layers import Attention, DeltaNet, Experts, FeedForward, Layer, Mixer, NormedNetwork
from pflash.models.shape import Multipliers


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int


@dataclass(frozen=True)
class WindowedSizes:
    """Of a model whose layers either slide, and see only a window, or attend to all tokens."""

    window: int
    slides: tuple[bool, ...]  # for each block
    sliding: Heads
    full: Heads
    hidden: tuple[int, ...]  # for each block
    experts: Experts | None = None
    borrowers: int = 0  # the last blocks, which have no keys and values of their own
    keys_serve_as_values: bool = False  # in the layers that attend to all
    input_width: int = 0


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]  # in a checkpoint's config.json
    attention: Callable[[int, int, int, int], Attention]  # of heads, KV heads, head size and rotary size
    ffn_norm_name: str = "ffn_norm"
    has_delta_nets: bool = False
    has_experts: bool = False
    has_shared_expert: bool = False
    has_multipliers: bool = False
    # Gemma's. Its embedding is multiplied by the root of the width, and its blocks norm their results.
    attention_scale: Callable[[int, int, Attention], float] | None = None  # of the width, the blocks and a layer
    has_gains: bool = False
    sees_ahead_in_windows_only: bool = False
    # Of checkpoints alone:
    rotary_share: float = 1  # of a head, if the configuration is silent
    centred_norms: bool = False  # their weights are stored less one
    may_scale_as_llama3: bool = False
    config_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_windows(self) -> bool:
        return self.attention_scale is not None

    def layers(self, mixers: Iterable[Mixer], feed_forward: FeedForward | Experts) -> tuple[Layer, ...]:
        return tuple(Layer(mixer, feed_forward, self.ffn_norm_name) for mixer in mixers)

    def windowed_layers(self, sizes: WindowedSizes) -> tuple[Layer, ...]:
        lenders = max(0, len(sizes.slides) - sizes.borrowers)
        if set(sizes.slides[:lenders]) != set(sizes.slides):
            raise ValueError(f"the last {sizes.borrowers} blocks borrow keys and values that no earlier block has")
        sliding = replace(self.attention(*sizes.sliding), window=sizes.window, sees_ahead=True)
        full = replace(self.attention(*sizes.full), sees_ahead=not self.sees_ahead_in_windows_only)
        full = replace(full, projects="keys") if sizes.keys_serve_as_values else full
        mixers = [sliding if slides else full for slides in sizes.slides]
        mixers[lenders:] = [replace(mixer, projects="neither") for mixer in mixers[lenders:]]
        return tuple(
            Layer(mixer, NormedNetwork(hidden, sizes.experts), self.ffn_norm_name, self.has_gains, sizes.input_width)
            for mixer, hidden in zip(mixers, sizes.hidden, strict=True)
        )

    def implied_multipliers(self, width: int, layers: tuple[Layer, ...]) -> Multipliers | None:
        """Those that no file states."""
        if not (self.attention_scale and isinstance(mixer := layers[0].mixer, Attention)):
            return None
        return Multipliers(width**0.5, 1, self.attention_scale(width, len(layers), mixer), 1)


def _gemma3_scale(width: int, blocks: int, attention: Attention) -> float:
    """The 27B differs, and only its number of blocks says so."""
    return float((width / attention.heads if blocks == 62 else attention.head_size) ** -0.5)


_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


ARCHITECTURES = {  # by `general.architecture`
    "llama": Architecture(("llama",), partial(Attention, adjacent_pairs=True), may_scale_as_llama3=True),
    "qwen2": Architecture(("qwen2",), partial(Attention, biased=True)),
    "qwen3": Architecture(("qwen3",), partial(Attention, head_norms=True)),
    "qwen35": Architecture(
        ("qwen3_5", "qwen3_5_text"),
        partial(Attention, head_norms=True, gated=True),
        ffn_norm_name="post_attention_norm",
        has_delta_nets=True,
        rotary_share=0.25,
        centred_norms=True,
    ),
    "granite": Architecture(("granite",), partial(Attention, adjacent_pairs=True), has_multipliers=True),
    "gemma3": Architecture(
        ("gemma3", "gemma3_text"),
        partial(Attention, head_norms=True),
        attention_scale=_gemma3_scale,
        centred_norms=True,
        config_defaults=_GEMMA_DEFAULTS | {"vocab_size": 262208, "query_pre_attn_scalar": 256, "sliding_window": 4096},
    ),
    "gemma4": Architecture(
        ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        partial(Attention, head_norms=True, norms_values=True),
        attention_scale=lambda *_: 1,
        has_gains=True,
        sees_ahead_in_windows_only=True,
        config_defaults=_GEMMA_DEFAULTS | {"vocab_size": 262144, "global_head_dim": 512, "sliding_window": 512},
    ),
}
ARCHITECTURES |= {
    "qwen3moe": replace(ARCHITECTURES["qwen3"], model_types=("qwen3_moe",), has_experts=True),
    "qwen35moe": replace(
        ARCHITECTURES["qwen35"],
        model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
        has_experts=True,
        has_shared_expert=True,
    ),
    "granitemoe": replace(ARCHITECTURES["granite"], model_types=("granitemoe",), has_experts=True),
}


def interleaved(delta: DeltaNet, attention: Attention, count: int, attention_interval: int) -> list[Mixer]:
    return [delta if (block + 1) % attention_interval else attention for block in range(count)]


def usual_windows(count: int, full_interval: int) -> list[bool]:
    return [(block + 1) % full_interval > 0 for block in range(count)]
