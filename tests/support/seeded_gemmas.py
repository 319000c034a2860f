"""Each kind of Gemma as a small `transformers` model."""

import transformers

from support.gemma import save_gemma_tokenizer

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "max_position_embeddings": 4096,
}
_FOURTH = _COMMON | {"global_head_dim": 128, "final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0}
_LARGE = _FOURTH | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_THIRD = {
    "num_hidden_layers": 6,
    "layer_types": None,
    "query_pre_attn_scalar": 42,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
}
_MIXTURE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMAS = {
    "gemma3": lambda: transformers.Gemma3TextConfig(**_COMMON | _THIRD),
    "gemma4": lambda: transformers.Gemma4TextConfig(**_LARGE | {"head_dim": 256, "global_head_dim": 512}),
    "gemma4-mixture": lambda: transformers.Gemma4TextConfig(**_LARGE | _MIXTURE),
    "gemma4-small": lambda: transformers.Gemma4TextConfig(**_FOURTH | _SMALL),
}
GEMMAS |= {f"{name}-past-f16": GEMMAS[name] for name in ("gemma3", "gemma4-small")}
GEMMAS["gemma4-all-experts-past-f16"] = lambda: transformers.Gemma4TextConfig(
    **_LARGE | _MIXTURE | {"num_experts": 3, "top_k_experts": 3}
)


def finish_gemma(name, model, folder):
    """After the weights have been drawn as for any model."""
    for key, values in model.state_dict().items():
        if key.endswith("layer_scalar"):
            values.uniform_(0.6, 1.1)
        elif key == "model.norm.weight":  # of both signs, or a tied head would only repeat the last token
            values.normal_(-1 if name.startswith("gemma3") else 0, 1)
        elif key.endswith("k_norm.weight") and name.startswith("gemma4"):  # its attention has no scale of its own
            values *= len(values) ** -0.5
        elif name.endswith("past-f16"):
            _enlarge(key, values)
    save_gemma_tokenizer(folder, name[:6], model.config.get_text_config().vocab_size)


def _enlarge(key, values):
    """The residual and the gated values then pass 65,504."""
    if key.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight", "input_norm.weight")):
        values.add_(1).mul_(1e5)
    elif "pre_feedforward_layernorm" in key:
        values.add_(1).mul_(400)
