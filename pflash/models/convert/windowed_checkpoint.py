"""What the configuration of a Gemma says. Published ones leave out whatever has its default."""

from typing import Any

from pflash.models.architectures import Architecture, Heads, WindowedSizes, usual_windows
from pflash.models.gguf_file import unsupported
from pflash.models.layers import Experts

Json = dict[str, Any]


def windowed_config(config: Json, row: Architecture) -> Json:
    """With its defaults, and with `rope_parameters` for both kinds of layer."""
    config = dict(row.config_defaults) | config
    if (
        config.get("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh"
        or config.get("attn_logit_softcapping")
        or config.get("use_bidirectional_attention") in (True, "all")
    ):
        raise ValueError(unsupported("variant of Gemma: it has another activation, or capped or two-way attention"))
    given = config.get("rope_parameters") or {}
    full = {"rope_theta": config.get("rope_theta", 1e6)} | (config.get("rope_scaling") or {})
    sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | given.get("sliding_attention", {})
    if sliding.get("rope_type", "default") != "default":
        raise ValueError(unsupported(f"RoPE scaling {sliding['rope_type']!r} in layers with a window"))
    return config | {
        "rope_parameters": full | given.get("full_attention", {}),
        "rope_local_base_freq": sliding["rope_theta"],
    }


def windowed_sizes(config: Json) -> WindowedSizes:
    count, heads = config["num_hidden_layers"], config["num_attention_heads"]
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    slides = slides or usual_windows(count, config.get("sliding_window_pattern", 6))
    kv_heads, size, shares_keys = config["num_key_value_heads"], config["head_dim"], config.get("attention_k_eq_v")
    full = {
        "head_dim": config.get("global_head_dim", size),
        "num_key_value_heads": (shares_keys and config.get("num_global_key_value_heads")) or kv_heads,
    }
    if "per_layer_config" in config:
        changes = {int(block): change for block, change in config["per_layer_config"].items() if change}
        full = {"head_dim": size, "num_key_value_heads": kv_heads} | next(iter(changes.values()), {})
    borrowers, hidden = config.get("num_kv_shared_layers", 0), config["intermediate_size"]
    widened = borrowers if config.get("use_double_wide_mlp") else 0
    experts = None
    if config.get("enable_moe_block"):
        each = config.get("moe_intermediate_size") or config["expert_intermediate_size"]
        experts = Experts(config["num_experts"], config["top_k_experts"], each, fused=True)
    return WindowedSizes(
        config["sliding_window"],
        tuple(slides),
        Heads(heads, kv_heads, size, size),
        Heads(heads, full["num_key_value_heads"], full["head_dim"], full["head_dim"]),
        (hidden,) * (count - widened) + (2 * hidden,) * widened,
        experts,
        borrowers,
        bool(shares_keys),
        config.get("hidden_size_per_layer_input") or 0,
    )


def query_gain(config: Json, implied_scale: float) -> float:
    """A file has no key for attention's scale, so a checkpoint with an unusual one gets it through its query norms."""
    scalar = config.get("query_pre_attn_scalar")
    return float(scalar**-0.5 / implied_scale if scalar else 1)
