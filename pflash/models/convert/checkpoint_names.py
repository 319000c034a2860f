"""Where a decoder's GGUF tensors lie in a checkpoint."""

from collections.abc import Container
from dataclasses import dataclass

from pflash.models.layers import NormedNetwork
from pflash.models.shape import ModelShape

_PROJECTIONS = ("gate", "up", "down")
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
# Where blocks norm their results, these whole names come first.
_NORMED_NAMES = {
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    **{f"post_ffw_norm{end}.weight": f"post_feedforward_layernorm{end}.weight" for end in ("", "_1", "_2")},
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "per_layer_token_embd.weight": "embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "per_layer_projection_norm.weight",
    "inp_gate.weight": "per_layer_input_gate.weight",
    "proj.weight": "per_layer_projection.weight",
    "post_norm.weight": "post_per_layer_input_norm.weight",
}
_GRANITE_ROUTER = "block_sparse_moe.router.layer.weight"
# All experts in one tensor: their gates and ups, and their downs.
_STACKED_EXPERTS = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)


@dataclass(frozen=True)
class Source:
    keys: tuple[str, ...]  # several are stacked
    half: int | None = None  # which half of each expert's rows is meant


def split_name(tensor: str) -> tuple[str, str, str]:
    """blk.3.attn_q.weight gives ("layers.3.", "attn_q", ".weight")."""
    prefix, rest = "", tensor
    if tensor.startswith("blk."):
        _, block, rest = tensor.split(".", 2)
        prefix = f"layers.{block}."
    role, dot, suffix = rest.partition(".")
    return prefix, role, dot + suffix


def source_of(tensor: str, shape: ModelShape, present: Container[str]) -> Source:
    prefix, role, suffix = split_name(tensor)
    if isinstance(shape.layers[0].feed_forward, NormedNetwork) and role + suffix in _NORMED_NAMES:
        return Source((prefix + _NORMED_NAMES[role + suffix],))
    if shape.experts and role.endswith("_exps"):
        projection = role.split("_")[1]
        for gate_up, down in _STACKED_EXPERTS:
            if prefix + down in present:
                is_down = projection == "down"
                return Source((prefix + down,)) if is_down else Source((prefix + gate_up,), int(projection == "up"))
        return Source(tuple(f"{prefix}mlp.experts.{n}.{projection}_proj.weight" for n in range(shape.experts.count)))
    if role == "ffn_gate_inp" and prefix + _GRANITE_ROUTER in present:
        return Source((prefix + _GRANITE_ROUTER,))
    return Source((prefix + _NAMES[role] + ("" if role == "ssm_dt" else suffix),))
