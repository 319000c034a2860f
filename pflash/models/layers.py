"""What a model is made of. Each spec gives its sizes, and the tensors that follow from them."""

from dataclasses import dataclass
from typing import Literal

TensorShapes = dict[str, tuple[int, ...]]  # by GGUF name, in NumPy order
Roles = dict[str, TensorShapes]  # by the name in csrc/model/decoder.h, the tensors that are stacked under it


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    adjacent_pairs: bool = False  # RoPE turns (2i, 2i + 1), not the two halves of the rotated part
    biased: bool = False
    head_norms: bool = False  # on each query and key
    gated: bool = False  # each query is followed by its output gate
    window: int = 0  # if not 0, a token sees only so many of those up to itself
    # With only keys, those serve as values too. With neither, it borrows both from the last layer of its kind.
    projects: Literal["keys_and_values", "keys", "neither"] = "keys_and_values"
    norms_values: bool = False  # with no weights
    sees_ahead: bool = False  # the tokens of an image can see all of it

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def query_stride(self) -> int:
        return self.head_size * (2 if self.gated else 1)

    def roles(self, width: int) -> Roles:
        kv_width = self.kv_heads * self.head_size
        others = {"keys_and_values": ("attn_k", "attn_v"), "keys": ("attn_k",), "neither": ()}[self.projects]
        outputs = {"attn_q": self.heads * self.query_stride} | dict.fromkeys(others, kv_width)
        roles: Roles = {
            "mixer_in": {f"{name}.weight": (rows, width) for name, rows in outputs.items()},
            "mixer_out": {"attn_output.weight": (width, self.heads * self.head_size)},
        }
        if self.biased:
            roles["bias"] = {f"{name}.bias": (rows,) for name, rows in outputs.items()}
        if self.head_norms:
            roles["query_norm"] = {"attn_q_norm.weight": (self.head_size,)}
        if self.head_norms and others:
            roles["key_norm"] = {"attn_k_norm.weight": (self.head_size,)}
        return roles


@dataclass(frozen=True)
class DeltaNet:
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

    def roles(self, width: int) -> Roles:
        heads = self.value_heads
        outputs = {"attn_qkv": self.channels, "attn_gate": self.value_width, "ssm_beta": heads, "ssm_alpha": heads}
        return {
            "mixer_in": {f"{name}.weight": (rows, width) for name, rows in outputs.items()},
            "convolution": {"ssm_conv1d.weight": (self.channels, self.taps)},
            "decay_rate": {"ssm_a": (heads,)},
            "decay_bias": {"ssm_dt.bias": (heads,)},
            "state_norm": {"ssm_norm.weight": (self.value_size,)},
            "mixer_out": {"ssm_out.weight": (width, self.value_width)},
        }


Mixer = Attention | DeltaNet


@dataclass(frozen=True)
class FeedForward:
    """SwiGLU."""

    hidden: int

    def roles(self, width: int) -> Roles:
        return {
            "ffn_in": {"ffn_gate.weight": (self.hidden, width), "ffn_up.weight": (self.hidden, width)},
            "ffn_out": {"ffn_down.weight": (width, self.hidden)},
        }


@dataclass(frozen=True)
class Experts:
    """Gated networks, of which a router chooses a few for each token."""

    count: int
    chosen: int
    hidden: int
    shared_hidden: int = 0  # of one more, which every token passes
    fused: bool = False  # one tensor has each expert's gate, and then its up

    def roles(self, width: int) -> Roles:
        def sizes(hidden: int, fused: bool) -> TensorShapes:
            rising = {"gate_up": 2 * hidden} if fused else {"gate": hidden, "up": hidden}
            return {name: (rows, width) for name, rows in rising.items()} | {"down": (width, hidden)}

        roles: Roles = {"router": {"ffn_gate_inp.weight": (self.count, width)}}
        for name, size in sizes(self.hidden, self.fused).items():
            roles[f"experts_{name}"] = {f"ffn_{name}_exps.weight": (self.count, *size)}
        if self.shared_hidden:
            roles["router"]["ffn_gate_inp_shexp.weight"] = (width,)
            for name, size in sizes(self.shared_hidden, False).items():
                roles[f"shared_{name}"] = {f"ffn_{name}_shexp.weight": size}
        return roles


@dataclass(frozen=True)
class NormedNetwork:
    """GELU-gated, with a norm on its result. Experts may work beside it, and then each of the two has a norm too."""

    hidden: int
    experts: Experts | None = None

    def roles(self, width: int) -> Roles:
        roles, norms = FeedForward(self.hidden).roles(width), {"ffn_out_norm": "post_ffw_norm.weight"}
        if self.experts:
            roles |= self.experts.roles(width) | {"experts_scales": {"ffn_down_exps.scale": (self.experts.count,)}}
            norms |= {
                "router_norm": "ffn_gate_inp.scale",
                "experts_norm": "pre_ffw_norm_2.weight",
                "network_out_norm": "post_ffw_norm_1.weight",
                "experts_out_norm": "post_ffw_norm_2.weight",
            }
        return roles | {role: {name: (width,)} for role, name in norms.items()}


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward | Experts | NormedNetwork  # with the last, the mixer's result is normed too
    ffn_norm_name: str
    has_gain: bool = False  # one number, which multiplies the block's output
    input_width: int = 0  # of an input of its own; see csrc/model/layer_inputs.h

    def roles(self, width: int) -> Roles:
        mixer_norm: Roles = {"mixer_norm": {"attn_norm.weight": (width,)}}
        ffn_norm: Roles = {"ffn_norm": {f"{self.ffn_norm_name}.weight": (width,)}}
        roles = mixer_norm | self.mixer.roles(width) | ffn_norm | self.feed_forward.roles(width)
        if isinstance(self.feed_forward, NormedNetwork):
            roles["mixer_out_norm"] = {"post_attention_norm.weight": (width,)}
        if self.input_width:
            roles["input_gate"] = {"inp_gate.weight": (self.input_width, width)}
            roles["input_out"] = {"proj.weight": (width, self.input_width)}
            roles["input_out_norm"] = {"post_norm.weight": (width,)}
        if self.has_gain:
            roles["input_gain" if self.input_width else "ffn_gain"] = {"layer_output_scale.weight": (1,)}
        return roles

    def tensor_shapes(self, width: int, block: int) -> TensorShapes:
        return {f"blk.{block}.{name}": size for parts in self.roles(width).values() for name, size in parts.items()}
