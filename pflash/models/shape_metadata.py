"""A model's shape as GGUF metadata, in both directions."""

import math
from typing import Any

from pflash.models.gguf_file import GgufFile
from pflash.models.rope import yarn_gain
from pflash.models.shape import ARCHITECTURES, ROPE_DIVISORS, DeltaShape, ModelShape, RopeScaling, hybrid_blocks

_ROPE_SCALINGS = ("none", "linear", "yarn")
_LARGEST_SIZE = 2**24  # far above any real model, and keeps sums of sizes inside 32 bits


class _Keys:
    """The metadata under the architecture's prefix."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, architecture + "."

    def size(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        value = self.file.get(self.prefix + key, int, default)
        if not lowest <= value <= _LARGEST_SIZE:
            raise self.file.error(f"{self.prefix}{key} is {value}, which is out of range")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.file.get(self.prefix + key, float, default)
        if not 0 < value < math.inf:
            raise self.file.error(f"{self.prefix}{key} is {value}, but must be positive")
        return value


def read_shape(file: GgufFile) -> ModelShape:
    architecture = file.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise file.unsupported(f"architecture {architecture!r}", ARCHITECTURES)
    keys = _Keys(file, architecture)
    if experts := keys.size("expert_count", 0, lowest=0):
        raise file.unsupported(f"variant of {architecture}: a mixture of {experts} experts")
    if "token_embd.weight" not in file.tensors:
        raise file.error("tensor token_embd.weight is missing")

    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    shape = ModelShape(
        architecture=architecture,
        vocabulary=file.tensors["token_embd.weight"].shape[0],
        width=width,
        ffn_width=keys.size("feed_forward_length"),
        recurrent=_read_blocks(keys, hybrid=architecture == "qwen35"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        rotary_size=keys.size("rope.dimension_count", head_size),
        rope_base=keys.positive("rope.freq_base", 10000.0),
        epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        context=keys.size("context_length"),
        tied="output.weight" not in file.tensors,
        delta=_read_delta(keys) if architecture == "qwen35" else None,
        rope_scaling=_read_rope_scaling(keys),
        has_rope_divisors=ROPE_DIVISORS in file.tensors,
    )
    if shape.rope_base <= 1:
        raise file.error(f"{keys.prefix}rope.freq_base is {shape.rope_base}, but must be above 1")
    if heads % shape.kv_heads:
        raise file.error(f"{heads} query heads cannot share {shape.kv_heads} KV heads evenly")
    if shape.rotary_size % 2 or shape.rotary_size > head_size:
        raise file.error(f"cannot rotate {shape.rotary_size} dimensions of heads of size {head_size}")
    return shape


def _read_blocks(keys: _Keys, hybrid: bool) -> tuple[bool, ...]:
    count = keys.size("block_count") - keys.size("nextn_predict_layers", 0, lowest=0)
    if count < 1:
        raise keys.file.error("the model has no blocks besides its multi-token-prediction blocks")
    if count > len(keys.file.tensors):
        raise keys.file.error(f"tensors are missing: {len(keys.file.tensors)} cannot make {count} blocks")
    if not hybrid:
        return (False,) * count
    listed = keys.file.get(keys.prefix + "attention.recurrent_layers", list, [])
    if not listed:
        return hybrid_blocks(count, keys.size("full_attention_interval", 4))
    if len(listed) < count or any(flag not in (0, 1) for flag in listed):
        raise keys.file.error(f"{keys.prefix}attention.recurrent_layers must have one flag per block")
    return tuple(bool(flag) for flag in listed[:count])


def _read_rope_scaling(keys: _Keys) -> RopeScaling:
    """A factor with no type is linear. Old files call it `scale_linear`, and write 0 for none."""
    file, prefix = keys.file, keys.prefix + "rope."
    factor_key = "scaling.factor" if prefix + "scaling.factor" in file.metadata else "scale_linear"
    factor = keys.positive(f"rope.{factor_key}") if file.metadata.get(prefix + factor_key) else 1.0
    kind = file.get(prefix + "scaling.type", str, "none" if factor == 1 else "linear")
    gain = keys.positive("rope.scaling.attn_factor", 1.0)
    if kind not in _ROPE_SCALINGS:
        raise file.unsupported(f"RoPE scaling {kind!r}", _ROPE_SCALINGS)
    if kind != "yarn":
        return RopeScaling(kind, factor if kind == "linear" else 1, gain)
    for key, usual in (("yarn_log_multiplier", 0), ("yarn_ext_factor", 1)):
        if (value := file.metadata.get(f"{prefix}scaling.{key}", usual)) != usual:
            raise file.unsupported(f"variant of YaRN: {key} is {value}")
    return RopeScaling(
        kind,
        factor,
        gain * keys.positive("rope.scaling.yarn_attn_factor", yarn_gain(factor)),
        keys.size("rope.scaling.original_context_length", keys.size("context_length")),
        keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        keys.positive("rope.scaling.yarn_beta_slow", 1.0),
    )


def _read_delta(keys: _Keys) -> DeltaShape:
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    key_size = keys.size("ssm.state_size")
    value_width = keys.size("ssm.inner_size", value_heads * key_size)
    if value_heads % key_heads or value_width % value_heads or value_width * key_size > _LARGEST_SIZE:
        raise keys.file.error(
            f"{value_heads} value heads do not fit {key_heads} key heads and a width of {value_width}"
        )
    return DeltaShape(key_heads, value_heads, key_size, value_width // value_heads, keys.size("ssm.conv_kernel"))


def shape_metadata(shape: ModelShape) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": shape.blocks,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": float(shape.epsilon),
        "rope.dimension_count": shape.rotary_size,
        "rope.freq_base": float(shape.rope_base),
    }
    if (scaling := shape.rope_scaling).kind != "none":
        keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
    if scaling.kind == "yarn":
        keys |= {
            "rope.scaling.original_context_length": scaling.original_context,
            "rope.scaling.attn_factor": scaling.gain / yarn_gain(scaling.factor),
            "rope.scaling.yarn_beta_fast": float(scaling.fast_turns),
            "rope.scaling.yarn_beta_slow": float(scaling.slow_turns),
        }
    if shape.delta:
        pairs = shape.rotary_size // 2
        interval = (*shape.recurrent, False).index(False) + 1
        keys |= {
            # How image models share the pairs among three axes. For text, all three are the position.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": shape.delta.taps,
            "ssm.state_size": shape.delta.key_size,
            "ssm.group_count": shape.delta.key_heads,
            "ssm.time_step_rank": shape.delta.value_heads,
            "ssm.inner_size": shape.delta.value_width,
            "full_attention_interval": interval,
        }
        if shape.recurrent != hybrid_blocks(shape.blocks, interval):
            keys["attention.recurrent_layers"] = list(shape.recurrent)
    return {f"{shape.architecture}.{key}": value for key, value in keys.items()}
