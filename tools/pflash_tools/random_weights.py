"""Random tensors that keep a network's activations at a realistic size."""

import math
import zlib
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pflash.models.tensor_types import BLOCK_SIZES, NewerType, TensorType, dequantize

_FLOATS: dict[TensorType, str] = {
    Type.F32: "float32",
    Type.F16: "float16",
    Type.BF16: "bfloat16",
    NewerType.F8_E4M3: "float8_e4m3fn",
}

# A block's 16-bit float fields: which 16-bit word, and its value relative to the scale. The default is {0: 1}.
_SCALE_FIELDS: dict[TensorType, dict[int, float]] = {
    Type.Q4_1: {0: 1, 1: -7.5},
    Type.Q5_1: {0: 1, 1: -15.5},
    Type.Q2_K: {40: 1, 41: 1.5},
    Type.Q3_K: {54: 1},
    Type.Q4_K: {0: 1, 1: 7.5},
    Type.Q5_K: {0: 1, 1: 15.5},
    Type.Q6_K: {104: 1},
}


def random_tensor(seed: int, name: str, shape: tuple[int, ...], kind: TensorType, gain: float = 1) -> NDArray[Any]:
    random = np.random.Generator(np.random.SFC64([seed % 2**64, zlib.crc32(name.encode())]))
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", ".scale", "_scale.weight")):
        return (gain * random.uniform(0.8, 1.2, shape)).astype(np.float32)
    if name.endswith("conv_base"):
        return random.uniform(-1, 1, shape).astype(np.float32)
    if name.endswith("ssm_a"):  # some heads forget within a few tokens, others remember thousands
        return -np.exp(random.uniform(-7, 0, shape)).astype(np.float32)
    deviation = gain * (0.1 if len(shape) == 1 and "ffn_gate_inp" not in name else shape[-1] ** -0.5)
    if kind in (Type.BF16, NewerType.F8_E4M3):
        import ml_dtypes  # noqa: F401  (teaches NumPy those names; it can take over a second to load)
    if kind in _FLOATS:
        values = random.random(shape, np.float32)
        values -= 0.5
        values *= deviation * math.sqrt(12)
        return values.astype(_FLOATS[kind], copy=False)
    # Random codes are written as they are: quantising 27 billion floats would take far longer.
    return _random_blocks(random, kind, math.prod(shape) // BLOCK_SIZES[kind][0], deviation / _unit_deviation(kind))


def _random_blocks(random: np.random.Generator, kind: TensorType, count: int, scale: float) -> NDArray[np.uint8]:
    if kind == Type.MXFP4:  # its scale is a power of two, in one byte
        codes = random.integers(0, 256, (count, BLOCK_SIZES[kind][1]), np.uint8)
        below = math.floor(math.log2(scale))
        share_above = (scale**2 / 4.0**below - 1) / 3  # mixes the two nearest so that the variance is right
        codes[:, 0] = 127 + below + (random.random(count, np.float32) < share_above)
        return codes
    if kind == Type.NVFP4:  # four scales in E4M3, where so small a number is a multiple of 2^-9
        codes = random.integers(0, 256, (count, BLOCK_SIZES[kind][1]), np.uint8)
        below = math.floor(scale)
        codes[:, :4] = below + (random.random((count, 4), np.float32) < (scale**2 - below**2) / (2 * below + 1))
        return codes
    words = BLOCK_SIZES[kind][1] // 2
    blocks = (
        random.bit_generator.random_raw(count * words // 4 + 1).view(np.uint16)[: count * words].reshape(count, words)
    )
    if kind == Type.IQ1_M:  # the scale's bits are spread over the tops of the last four words
        bits = np.float16(scale).view(np.uint16) ^ blocks[:, -1:] & 0x8000
        blocks[:, -4:] = blocks[:, -4:] & 0xFFF | (bits >> np.arange(0, 16, 4, dtype=np.uint16)) << 12
        return blocks.view(np.uint8)
    fields = _SCALE_FIELDS.get(kind, {0: 1})
    signs = blocks[:, min(fields)] & 0x8000  # a random sign per block centres the values
    for word, relative in fields.items():
        blocks[:, word] = signs ^ np.float16(scale * relative).view(np.uint16)
    return blocks.view(np.uint8)


@cache
def _unit_deviation(kind: TensorType) -> float:
    return float(dequantize(_random_blocks(np.random.default_rng(0), kind, 512, 1.0), kind).std())
