"""What a Hugging Face checkpoint's JSON files say: its shape, vocabulary, template and sampling."""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType

from pflash.errors import ModelError
from pflash.models.shape import DeltaShape, ModelShape, hybrid_blocks
from pflash.models.vocabulary import PRE_TOKENIZERS, Vocabulary

_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}
_SAMPLING = {"temperature": ("temp", float), "top_p": ("top_p", float), "top_k": ("top_k", int)}


def read_checkpoint(folder: Path) -> tuple[ModelShape, dict[str, Any]]:
    """Returns the shape, and the rest of the GGUF metadata."""
    outer = _read_json(folder / "config.json")
    config = outer | outer.get("text_config", {})
    try:
        shape = _shape(config)
        return shape, _metadata(folder, config, shape)
    except KeyError as error:
        raise ModelError(f"{folder}: its configuration or tokenizer has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{folder}: {error}") from None


def _read_json(path: Path, required: bool = True) -> dict[str, Any]:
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


def _shape(config: dict[str, Any]) -> ModelShape:
    architecture = _ARCHITECTURES.get(config["model_type"])
    if architecture is None:
        raise ValueError(f"unsupported architecture {config['model_type']!r}; supported: {', '.join(_ARCHITECTURES)}")
    rope = config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    if (scaling := rope.get("rope_type") or rope.get("type") or "default") != "default":
        raise ValueError(f"unsupported RoPE scaling {scaling!r}")
    if (
        config.get("use_sliding_window")
        or config.get("quantization_config")
        or config.get("hidden_act", "silu") != "silu"
    ):
        raise ValueError("sliding windows, quantised checkpoints and activations other than SiLU are not supported")

    blocks, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    recurrent, delta = (False,) * blocks, None
    if architecture == "qwen35":
        listed = tuple(kind == "linear_attention" for kind in config.get("layer_types") or ())
        recurrent = listed or hybrid_blocks(blocks, config.get("full_attention_interval", 4))
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        delta = DeltaShape(*(config[f"linear_{name}"] for name in names))
    return ModelShape(
        architecture=architecture,
        vocabulary=config["vocab_size"],
        width=config["hidden_size"],
        ffn_width=config["intermediate_size"],
        recurrent=recurrent,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        rotary_size=int(head_size * rope.get("partial_rotary_factor", 0.25 if delta else 1)),
        rope_base=rope.get("rope_theta", 10000.0),
        epsilon=config["rms_norm_eps"],
        context=config["max_position_embeddings"],
        tied=config.get("tie_word_embeddings", False),
        delta=delta,
    )


def _metadata(folder: Path, config: dict[str, Any], shape: ModelShape) -> dict[str, Any]:
    options = _read_json(folder / "tokenizer_config.json", required=False)
    metadata = _vocabulary(_read_json(folder / "tokenizer.json"), options, config, shape.vocabulary).metadata()

    template = options.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if template:
        metadata["tokenizer.chat_template"] = template

    generation = _read_json(folder / "generation_config.json", required=False)
    for name, (key, kind) in _SAMPLING.items():
        if generation.get(name) is not None:
            metadata[f"general.sampling.{key}"] = kind(generation[name])
    return metadata


def _vocabulary(spec: dict[str, Any], options: dict[str, Any], config: dict[str, Any], size: int) -> Vocabulary:
    model = spec["model"]
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback"):
        raise ValueError("unsupported tokenizer: only byte-level BPE is supported")
    entries = {token: (text, TokenType.NORMAL) for text, token in model["vocab"].items()}
    declared = [added | {"id": int(token)} for token, added in options.get("added_tokens_decoder", {}).items()]
    for added in declared + spec.get("added_tokens", []):
        entries[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    if max(entries) >= size:
        raise ValueError(f"the tokenizer has {max(entries) + 1} tokens, but the model only {size} embeddings")
    padded = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]

    ids = {text: token for token, (text, _) in entries.items()}
    roles = {}
    for role in ("bos", "eos"):
        named = options.get(f"{role}_token")
        token = ids.get(named["content"] if isinstance(named, dict) else named, config.get(f"{role}_token_id"))
        if isinstance(token, int) and token < size:
            roles[role] = token
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    tokens, types = [text for text, _ in padded], [int(kind) for _, kind in padded]
    return Vocabulary(_pre_tokenizer_name(spec), tokens, types, merges, roles, bool(options.get("add_bos_token")))


def _pre_tokenizer_name(spec: dict[str, Any]) -> str:
    top = spec.get("pre_tokenizer") or {}
    steps = {step.get("type"): step for step in top.get("pretokenizers", [top])}
    pattern = steps.get("Split", {}).get("pattern", {}).get("Regex")
    if "ByteLevel" in steps and not steps["ByteLevel"].get("add_prefix_space"):
        for name, rules in PRE_TOKENIZERS.items():
            if (rules.pattern, rules.single_digits) == (pattern, "Digits" in steps):
                return name
    raise ValueError(f"unsupported pre-tokenizer; supported: {', '.join(PRE_TOKENIZERS)}")
