"""The types that a GGUF's tensors can have, and those of them that the kernels read."""

from enum import IntEnum

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray


class NewerType(IntEnum):
    """In llama.cpp, but not yet in a release of the `gguf` package."""

    F8_E4M3 = 43


TensorType = GGMLQuantizationType | NewerType

# The values and the bytes in a block.
BLOCK_SIZES: dict[TensorType, tuple[int, int]] = {NewerType.F8_E4M3: (1, 1)}
BLOCK_SIZES.update(GGML_QUANT_SIZES.items())
TYPE_NUMBERED = {int(kind): kind for kind in BLOCK_SIZES}
TYPE_NAMED = {kind.name: kind for kind in BLOCK_SIZES}

_READ_BY_KERNELS = (
    "F32 F16 BF16 F8_E4M3 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4 NVFP4"
)
TENSOR_TYPES = tuple(TYPE_NAMED[name] for name in _READ_BY_KERNELS.split())


def row_bytes(kind: TensorType, columns: int) -> int:
    block_values, block_bytes = BLOCK_SIZES[kind]
    return columns // block_values * block_bytes


def dequantize(rows: NDArray[np.uint8], kind: TensorType) -> NDArray[np.float32]:
    if kind == NewerType.F8_E4M3:
        import ml_dtypes  # it can take over a second to load

        return np.asarray(rows.view(ml_dtypes.float8_e4m3fn), np.float32)
    return quants.dequantize(rows, GGMLQuantizationType(kind))
