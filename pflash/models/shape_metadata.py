"""A model's shape as GGUF metadata, in both directions."""

from dataclasses import astuple
from typing import Any

from pflash.models.architectures import ARCHITECTURES, Architecture, Heads, interleaved
from pflash.models.gguf_file import GgufFile
from pflash.models.keys import LARGEST_SIZE, Keys
from pflash.models.layers import Attention, DeltaNet, Experts, FeedForward, Layer, Mixer
from pflash.models.rope import yarn_gain
from pflash.models.shape import ROPE_DIVISORS, ModelShape, Multipliers, RopeScaling
from pflash.models.window_metadata import read_windowed_sizes, window_metadata

MULTIPLIER_KEYS = ("embedding_scale", "residual_scale", "attention.scale", "logit_scale")
_ROPE_SCALINGS = ("none", "linear", "yarn")
_COMPANIONS = {
    "clip": "a projector; name its model, and give this file to --mmproj",
    "bert": "an encoder; name a model that writes, and give this file to --prefill-encoder",
}


def read_shape(file: GgufFile) -> ModelShape:
    architecture = file.get("general.architecture", str)
    if architecture in _COMPANIONS:
        raise file.error(f"it writes no text, but is {_COMPANIONS[architecture]}")
    if architecture not in ARCHITECTURES:
        raise file.unsupported(f"architecture {architecture!r}", ARCHITECTURES)
    keys = Keys(file, architecture)
    if "token_embd.weight" not in file.tensors:
        raise file.error("tensor token_embd.weight is missing")

    row, width = ARCHITECTURES[architecture], keys.size("embedding_length")
    layers = _read_layers(keys, row, width)
    is_capped = row.has_windows and file.metadata.get(keys.prefix + "final_logit_softcapping")
    shape = ModelShape(
        architecture=architecture,
        vocabulary=file.tensors["token_embd.weight"].shape[0],
        width=width,
        layers=layers,
        rope_base=keys.positive("rope.freq_base", 10000.0),
        epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        context=keys.size("context_length"),
        tied="output.weight" not in file.tensors,
        rope_scaling=_read_rope_scaling(keys),
        has_rope_divisors=ROPE_DIVISORS in file.tensors,
        multipliers=_read_multipliers(keys, _read_attention(keys, row, width))
        if row.has_multipliers
        else row.implied_multipliers(width, layers),
        window_rope_base=keys.positive("rope.freq_base_swa", 10000.0),
        logit_cap=keys.positive("final_logit_softcapping") if is_capped else 0,
    )
    if shape.rope_base <= 1:
        raise file.error(f"{keys.prefix}rope.freq_base is {shape.rope_base}, but must be above 1")
    if not shape.attention_blocks:
        raise file.unsupported(f"variant of {architecture}: none of its blocks has attention to all tokens")
    return shape


def _read_attention(keys: Keys, row: Architecture, width: int) -> Attention:
    heads = keys.size("attention.head_count")
    kv_heads, head_size = keys.size("attention.head_count_kv", heads), keys.size("attention.key_length", width // heads)
    rotary_size = keys.size("rope.dimension_count", head_size)
    return row.attention(*keys.checked(Heads(heads, kv_heads, head_size, rotary_size)))


def _read_layers(keys: Keys, row: Architecture, width: int) -> tuple[Layer, ...]:
    count = keys.size("block_count") - keys.size("nextn_predict_layers", 0, lowest=0)
    if count < 1:
        raise keys.file.error("the model has no blocks besides its multi-token-prediction blocks")
    if count > len(keys.file.tensors):
        raise keys.file.error(f"tensors are missing: {len(keys.file.tensors)} cannot make {count} blocks")
    if not row.has_windows:
        return row.layers(_read_mixers(keys, row, width, count), _read_feed_forward(keys, row))
    experts = _read_experts(keys, row) if keys.size("expert_count", 0, lowest=0) else None
    sizes = read_windowed_sizes(keys, row, count, experts)
    if count * sizes.input_width > LARGEST_SIZE:
        raise keys.file.error(f"{count} blocks cannot each have an input of width {sizes.input_width}")
    try:
        return row.windowed_layers(sizes)
    except ValueError as error:
        raise keys.file.error(str(error)) from None


def _read_mixers(keys: Keys, row: Architecture, width: int, count: int) -> list[Mixer]:
    attention = _read_attention(keys, row, width)
    if not row.has_delta_nets:
        return [attention] * count
    delta, listed = _read_delta(keys), keys.file.get(keys.prefix + "attention.recurrent_layers", list, [])
    if not listed:
        return interleaved(delta, attention, count, keys.size("full_attention_interval", 4))
    if len(listed) < count or any(flag not in (0, 1) for flag in listed):
        raise keys.file.error(f"{keys.prefix}attention.recurrent_layers must have one flag per block")
    return [delta if flag else attention for flag in listed[:count]]


def _read_feed_forward(keys: Keys, row: Architecture) -> FeedForward | Experts:
    if row.has_experts:
        return _read_experts(keys, row)
    if count := keys.size("expert_count", 0, lowest=0):
        raise keys.file.unsupported(f"variant of {keys.prefix[:-1]}: a mixture of {count} experts")
    return FeedForward(keys.size("feed_forward_length"))


def _read_experts(keys: Keys, row: Architecture) -> Experts:
    count, chosen = keys.size("expert_count"), keys.size("expert_used_count")
    hidden = keys.size("expert_feed_forward_length", 0, lowest=0) or keys.size("feed_forward_length")
    if chosen > count or count * max(2 * hidden, keys.size("embedding_length")) > LARGEST_SIZE:
        raise keys.file.error(f"cannot choose {chosen} of {count} experts of width {hidden}")
    shared = keys.size("expert_shared_feed_forward_length") if row.has_shared_expert else 0
    return Experts(count, chosen, hidden, shared, fused="blk.0.ffn_gate_up_exps.weight" in keys.file.tensors)


def _read_multipliers(keys: Keys, attention: Attention) -> Multipliers:
    """One that is absent or 0 changes nothing."""
    if not keys.file.get(keys.prefix + "rope.scaling.finetuned", bool, True):
        raise keys.file.unsupported(f"variant of {keys.prefix[:-1]}: it has no position encoding")
    neutral = (1, 1, attention.head_size**-0.5, 1)
    pairs = zip(MULTIPLIER_KEYS, neutral, strict=True)
    return Multipliers(*(keys.positive(key) if keys.file.metadata.get(keys.prefix + key) else it for key, it in pairs))


def _read_rope_scaling(keys: Keys) -> RopeScaling:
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


def _read_delta(keys: Keys) -> DeltaNet:
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    key_size = keys.size("ssm.state_size")
    value_width = keys.size("ssm.inner_size", value_heads * key_size)
    if value_heads % key_heads or value_width % value_heads or value_width * key_size > LARGEST_SIZE:
        raise keys.file.error(
            f"{value_heads} value heads do not fit {key_heads} key heads and a width of {value_width}"
        )
    return DeltaNet(key_heads, value_heads, key_size, value_width // value_heads, keys.size("ssm.conv_kernel"))


def shape_metadata(shape: ModelShape) -> dict[str, Any]:
    row = ARCHITECTURES[shape.architecture]
    attention, mixers = shape.attention, [layer.mixer for layer in shape.layers]
    keys: dict[str, Any] = {
        "block_count": shape.blocks,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.layers[0].feed_forward.hidden,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": float(shape.epsilon),
        "rope.dimension_count": attention.rotary_size,
        "rope.freq_base": float(shape.rope_base),
    }
    if experts := shape.experts:
        keys |= {
            "expert_count": experts.count,
            "expert_used_count": experts.chosen,
            "expert_feed_forward_length": experts.hidden,
            **({"expert_shared_feed_forward_length": experts.shared_hidden} if experts.shared_hidden else {}),
        }
    if row.has_windows:
        keys |= window_metadata(shape)
    if row.has_multipliers and shape.multipliers:
        keys |= dict(zip(MULTIPLIER_KEYS, map(float, astuple(shape.multipliers)), strict=True))
    if (scaling := shape.rope_scaling).kind != "none":
        keys |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
    if scaling.kind == "yarn":
        keys |= {
            "rope.scaling.original_context_length": scaling.original_context,
            "rope.scaling.attn_factor": scaling.gain / yarn_gain(scaling.factor),
            "rope.scaling.yarn_beta_fast": float(scaling.fast_turns),
            "rope.scaling.yarn_beta_slow": float(scaling.slow_turns),
        }
    if delta := shape.delta:
        pairs = attention.rotary_size // 2
        interval = shape.attention_blocks[0] + 1
        keys |= {
            # How image models share the pairs among three axes. For text, all three are the position.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": delta.taps,
            "ssm.state_size": delta.key_size,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.value_heads,
            "ssm.inner_size": delta.value_width,
            "full_attention_interval": interval,
        }
        if mixers != interleaved(delta, attention, shape.blocks, interval):
            keys["attention.recurrent_layers"] = [mixer == delta for mixer in mixers]
    return {f"{shape.architecture}.{key}": value for key, value in keys.items()}
