"""A file's multi-token-prediction block, which follows the trunk."""

from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf.quants import dequantize

from pflash.models.gguf_file import StoredTensor
from pflash.models.model_file import TENSOR_TYPES, ModelFile
from pflash.models.shape import tensor_shapes


def prediction_block_fault(model: ModelFile) -> str | None:
    """Why the file has no usable one."""
    shape, prefix = model.shape, f"blk.{model.shape.blocks}."
    if not any(name.startswith(prefix) for name in model.file.tensors):
        return "it has no multi-token-prediction block"
    one_block = tensor_shapes(replace(shape, recurrent=(False,)))
    expected = {name.removeprefix("blk.0."): size for name, size in one_block.items() if name.startswith("blk.0.")}
    expected |= {f"nextn.{name}.weight": (shape.width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    for name, size in (expected | {"nextn.eh_proj.weight": (shape.width, 2 * shape.width)}).items():
        tensor = model.file.tensors.get(prefix + name)
        if tensor is None:
            return f"tensor {prefix}{name} is missing"
        if tensor.shape != size or tensor.type not in TENSOR_TYPES:
            return f"tensor {prefix}{name} is {tensor.type.name} of shape {tensor.shape}, and should have shape {size}"
    return None


def joining_weights(model: ModelFile) -> dict[str, list[StoredTensor]]:
    """What the block has besides an ordinary one's weights, under the decoder's names."""
    stored, prefix = model.file.tensors, f"blk.{model.shape.blocks}.nextn."
    norms = {"token_norm": "enorm", "hidden_norm": "hnorm", "output_norm": "shared_head_norm"}
    weights = {role: stored[f"{prefix}{name}.weight"] for role, name in norms.items()}
    joint, width = stored[f"{prefix}eh_proj.weight"], model.shape.width
    if width % GGML_QUANT_SIZES[joint.type][0]:
        joint = StoredTensor.from_floats(dequantize(joint.data, joint.type))
    for role, columns in zip(("token_in", "hidden_in"), np.hsplit(joint.data, 2), strict=True):
        weights[role] = StoredTensor(joint.type, (width, width), np.ascontiguousarray(columns))
    return {f"next.{role}": [tensor] for role, tensor in weights.items()}
