"""The metadata of a model in which most layers see only a window, in both directions."""

from typing import Any

from pflash.models.architectures import Architecture, Heads, WindowedSizes, usual_windows
from pflash.models.keys import Keys
from pflash.models.layers import Attention, Experts
from pflash.models.shape import ModelShape

_PATTERN = "attention.sliding_window_pattern"
WINDOW_KEYS = f"""
    {_PATTERN} attention.sliding_window attention.shared_kv_layers attention.key_length_swa attention.value_length_swa
    rope.dimension_count_swa rope.freq_base_swa final_logit_softcapping embedding_length_per_layer_input
""".split()


def read_windowed_sizes(keys: Keys, row: Architecture, count: int, experts: Experts | None) -> WindowedSizes:
    window = keys.size("attention.sliding_window", 0, lowest=0)
    if isinstance(keys.file.metadata.get(keys.prefix + _PATTERN), list):
        slides = [bool(flag) for flag in keys.for_each_block(_PATTERN, count, lowest=0)]
    else:
        slides = usual_windows(count, keys.size(_PATTERN, 6))
    slides = [flag and window > 0 for flag in slides]
    heads = keys.size("attention.head_count")
    kv_heads = keys.for_each_block("attention.head_count_kv", count, heads)
    full_size = keys.size("attention.key_length", keys.size("embedding_length") // heads)

    def heads_of(sliding: bool, suffix: str) -> Heads:
        shared = {number for number, flag in zip(kv_heads, slides, strict=True) if flag == sliding} or {heads}
        if len(shared) > 1:
            raise keys.file.unsupported(f"variant of {keys.prefix[:-1]}: layers of one kind differ in their KV heads")
        size = keys.size(f"attention.key_length{suffix}", full_size)
        usual = keys.size("rope.dimension_count", size) if size == full_size else size
        return keys.checked(Heads(heads, shared.pop(), size, keys.size(f"rope.dimension_count{suffix}", usual)))

    first_full = f"blk.{next((block for block in range(count) if not slides[block]), 0)}."
    has_values = any(f"{first_full}attn_{name}.weight" in keys.file.tensors for name in ("v", "qkv"))
    return WindowedSizes(
        window,
        tuple(slides),
        heads_of(True, "_swa"),
        heads_of(False, ""),
        tuple(keys.for_each_block("feed_forward_length", count)),
        experts,
        borrowers=keys.size("attention.shared_kv_layers", 0, lowest=0),
        keys_serve_as_values=row.attention(1, 1, 1, 1).norms_values and not has_values,
        input_width=keys.size("embedding_length_per_layer_input", 0, lowest=0),
    )


def window_metadata(shape: ModelShape) -> dict[str, Any]:
    """It goes over what any model has."""
    mixers = [layer.mixer for layer in shape.layers if isinstance(layer.mixer, Attention)]
    sliding = shape.sliding_attention or shape.attention
    keys: dict[str, Any] = {
        "attention.sliding_window": sliding.window,
        _PATTERN: [mixer.window > 0 for mixer in mixers],
        "attention.shared_kv_layers": sum(mixer.projects == "neither" for mixer in mixers),
        "attention.key_length_swa": sliding.head_size,
        "attention.value_length_swa": sliding.head_size,
        "rope.dimension_count_swa": sliding.rotary_size,
        "rope.freq_base_swa": float(shape.window_rope_base),
        "final_logit_softcapping": float(shape.logit_cap),
        "embedding_length_per_layer_input": shape.input_width,
    }
    by_block = {
        "attention.head_count_kv": [mixer.kv_heads for mixer in mixers],
        "feed_forward_length": [layer.feed_forward.hidden for layer in shape.layers],
    }
    return keys | {key: values for key, values in by_block.items() if len(set(values)) > 1}
