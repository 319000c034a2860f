"""RoPE's frequencies, and the ways in which a model stretches them over a longer context."""

import math

import numpy as np
from numpy.typing import NDArray

from pflash.models.shape import ModelShape, RopeScaling

Floats = NDArray[np.float32]


def plain_frequencies(base: float, size: int) -> Floats:
    return np.float32(1) / (base ** (np.arange(0, size, 2) / size)).astype(np.float32)


def rope_frequencies(shape: ModelShape) -> Floats:
    """Radians per position, for each pair. A file's `rope_freqs.weight` divides them further."""
    plain, scaling = plain_frequencies(shape.rope_base, shape.attention.rotary_size), shape.rope_scaling
    slowed = _yarn_shares(shape, scaling) if scaling.kind == "yarn" else np.ones(len(plain))
    return (plain * (1 - slowed + slowed / scaling.factor)).astype(np.float32)


def yarn_gain(factor: float, strength: float = 1) -> float:
    """YaRN lengthens queries and keys, so that attention stays as sharp over more positions."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def llama3_divisors(shape: ModelShape, factor: float, original_context: int, few: float, many: float) -> Floats:
    """A pair that turns `many` times in the original context keeps its pace; one that turns `few` slows by `factor`."""
    turns = rope_frequencies(shape).astype(np.float64) * original_context / (2 * math.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns > many
    return np.asarray(1 / (kept + (1 - kept) / factor), np.float32)


def proportional_divisors(shape: ModelShape, share: float) -> Floats:
    """Only that share of the pairs turns, at the pace that it would have among all."""
    pairs = shape.attention.rotary_size // 2
    return np.where(np.arange(pairs) < int(share * pairs), 1, 1e30).astype(np.float32)


def _yarn_shares(shape: ModelShape, scaling: RopeScaling) -> NDArray[np.float64]:
    """How much of the slowing each pair gets: none for the fast ones, rising evenly to all of it for the slow ones."""
    size = shape.attention.rotary_size

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(scaling.original_context / (2 * math.pi * times), shape.rope_base)

    first = max(math.floor(pair_that_turns(scaling.fast_turns)), 0)
    last = min(math.ceil(pair_that_turns(scaling.slow_turns)), size - 1)
    return np.clip((np.arange(size // 2, dtype=np.float64) - first) / max(last - first, 1e-3), 0, 1)
