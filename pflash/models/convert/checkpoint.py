"""What a Hugging Face checkpoint's JSON files say: its shape, vocabulary, template and sampling."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pflash.errors import ModelError
from pflash.models.architectures import ARCHITECTURES, Architecture, interleaved
from pflash.models.convert.checkpoint_vocabulary import read_vocabulary
from pflash.models.convert.windowed_checkpoint import query_gain, windowed_config, windowed_sizes
from pflash.models.gguf_file import unsupported
from pflash.models.layers import DeltaNet, Experts, FeedForward, Layer, Mixer
from pflash.models.rope import Floats, llama3_divisors, proportional_divisors, yarn_gain
from pflash.models.shape import ROPE_DIVISORS, ModelShape, Multipliers, RopeScaling

_ARCHITECTURES = {kind: name for name, row in ARCHITECTURES.items() for kind in row.model_types}
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
# generation_config.json's names, and theirs under `general.sampling`.
_SAMPLING = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
    **{name: name for name in ("top_p", "top_k", "min_p", "penalty_repeat", "penalty_last_n", "typical_p")},
    **{name: name for name in ("xtc_probability", "mirostat", "no_repeat_ngram_size")},
}


def read_checkpoint(folder: Path) -> tuple[ModelShape, dict[str, Any], dict[str, Floats], float]:
    """Returns the shape, the rest of the GGUF metadata, the tensors that follow from the configuration, and what
    multiplies the query norms."""
    outer = read_json(folder / "config.json")
    config = outer | outer.get("text_config", {})
    try:
        if (architecture := _ARCHITECTURES.get(config["model_type"])) is None:
            raise ValueError(unsupported(f"architecture {config['model_type']!r}", _ARCHITECTURES))
        if (row := ARCHITECTURES[architecture]).has_windows:
            config = windowed_config(config, row)
        rope = config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
        shape, tensors = _with_rope_scaling(_shape(architecture, config, rope), rope)
        gain = query_gain(config, shape.multipliers.attention) if shape.multipliers else 1
        return shape, _metadata(folder, config, shape), tensors, gain
    except KeyError as error:
        raise ModelError(f"{folder}: its configuration or tokenizer has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{folder}: {error}") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise ModelError(f"{path} not found")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def read_template(folder: Path, options: dict[str, Any]) -> str:
    """`options` are those of tokenizer_config.json."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = options.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return str(template or "")


def _shape(architecture: str, config: dict[str, Any], rope: dict[str, Any]) -> ModelShape:
    if (
        config.get("use_sliding_window")
        or config.get("quantization_config")
        or config.get("hidden_act", "silu") != "silu"
    ):
        raise ValueError("sliding windows, quantised checkpoints and activations other than SiLU are not supported")

    row, width = ARCHITECTURES[architecture], config["hidden_size"]
    layers = row.windowed_layers(windowed_sizes(config)) if row.has_windows else _layers(config, rope, row)
    multipliers = row.implied_multipliers(width, layers)
    shape = ModelShape(
        architecture=architecture,
        vocabulary=config["vocab_size"],
        width=width,
        layers=layers,
        rope_base=rope.get("rope_theta", 10000.0),
        epsilon=config["rms_norm_eps"],
        context=config["max_position_embeddings"],
        tied=config.get("tie_word_embeddings", False),
        multipliers=Multipliers(*(float(config[key]) for key in _MULTIPLIERS)) if row.has_multipliers else multipliers,
        window_rope_base=config.get("rope_local_base_freq", 10000.0),
        logit_cap=config.get("final_logit_softcapping") or 0,
    )
    if not shape.attention_blocks:
        raise ValueError(unsupported(f"variant of {architecture}: none of its blocks has attention to all tokens"))
    return shape


def _layers(config: dict[str, Any], rope: dict[str, Any], row: Architecture) -> tuple[Layer, ...]:
    blocks, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rotary_size = int(head_size * rope.get("partial_rotary_factor", row.rotary_share))
    attention = row.attention(heads, config.get("num_key_value_heads") or heads, head_size, rotary_size)
    mixers: list[Mixer] = [attention] * blocks
    if row.has_delta_nets:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        delta = DeltaNet(*(config[f"linear_{name}"] for name in names))
        mixers = [delta if kind == "linear_attention" else attention for kind in config.get("layer_types") or ()]
        mixers = mixers or interleaved(delta, attention, blocks, config.get("full_attention_interval", 4))
    return row.layers(mixers, _feed_forward(config, row))


def _feed_forward(config: dict[str, Any], row: Architecture) -> FeedForward | Experts:
    if not row.has_experts:
        return FeedForward(config["intermediate_size"])
    if config["model_type"] == "qwen3_moe" and not config.get("norm_topk_prob"):
        raise ValueError(unsupported("variant of qwen3moe: its experts' weights do not add up to 1 (norm_topk_prob)"))
    return Experts(
        count=config.get("num_experts") or config["num_local_experts"],
        chosen=config["num_experts_per_tok"],
        hidden=config.get("moe_intermediate_size") or config["intermediate_size"],
        shared_hidden=config["shared_expert_intermediate_size"] if row.has_shared_expert else 0,
    )


def _with_rope_scaling(shape: ModelShape, rope: dict[str, Any]) -> tuple[ModelShape, dict[str, Floats]]:
    def positive(key: str, default: float | None = None) -> float:
        value = default if rope.get(key) is None else rope[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"the RoPE scaling's {key} must be a positive number, not {value!r}")
        return value

    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return shape, {}
    if kind == "proportional" and ARCHITECTURES[shape.architecture].has_windows:
        divisors = proportional_divisors(shape, positive("partial_rotary_factor", 1)) * positive("factor", 1)
        return replace(shape, has_rope_divisors=True), {ROPE_DIVISORS: divisors}
    if kind == "linear":
        return replace(shape, rope_scaling=RopeScaling(kind, positive("factor"))), {}
    original = int(positive("original_max_position_embeddings", shape.context))
    if kind == "llama3" and ARCHITECTURES[shape.architecture].may_scale_as_llama3:
        bounds = positive("low_freq_factor"), positive("high_freq_factor")
        divisors = llama3_divisors(shape, positive("factor"), original, *bounds)
        return replace(shape, has_rope_divisors=True), {ROPE_DIVISORS: divisors}
    if kind != "yarn" or not rope.get("truncate", True):
        supported = ["linear", "yarn (with truncate)", "llama3 (for llama)"]
        raise ValueError(unsupported(f"RoPE scaling {kind!r}", supported))
    factor = positive("factor", shape.context / original)
    gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, positive("mscale")) / yarn_gain(factor, positive("mscale_all_dim"))
    turns = positive("beta_fast", 32), positive("beta_slow", 1)
    scaling = RopeScaling(kind, factor, positive("attention_factor", gain), original, *turns)
    # Those who turn YaRN on in a published configuration usually leave its context as it was.
    return replace(shape, rope_scaling=scaling, context=max(shape.context, int(factor * original))), {}


def _metadata(folder: Path, config: dict[str, Any], shape: ModelShape) -> dict[str, Any]:
    options = read_json(folder / "tokenizer_config.json", required=False)
    metadata = read_vocabulary(read_json(folder / "tokenizer.json"), options, config, shape.vocabulary).metadata()

    if template := read_template(folder, options):
        metadata["tokenizer.chat_template"] = template

    generation = read_json(folder / "generation_config.json", required=False)
    for name, key in _SAMPLING.items():
        if (value := generation.get(name)) is not None:
            is_count = key in ("top_k", "penalty_last_n", "mirostat")  # -1 is "all", and counts are unsigned
            metadata[f"general.sampling.{key}"] = int(value) % 2**31 if is_count else float(value)
    if suppressed := generation.get("suppress_tokens"):
        metadata["tokenizer.ggml.suppress_tokens"] = list(map(int, suppressed))
    if generation.get("do_sample") is False:
        metadata["general.sampling.temp"] = 0.0
    return metadata
