"""A file's multi-token-prediction block, which follows the trunk."""

from dataclasses import replace

import numpy as np

from pflash.errors import ModelError
from pflash.models.gguf_file import StoredTensor
from pflash.models.layers import TensorShapes
from pflash.models.model_file import ModelFile
from pflash.models.tensor_layouts import plain_tensors
from pflash.models.tensor_types import BLOCK_SIZES, TENSOR_TYPES


def prediction_block_fault(model: ModelFile) -> str | None:
    """Why the file has no usable one."""
    try:
        tensors = prediction_tensors(model)
    except ModelError as error:
        return str(error).removeprefix(f"{model.file.path}: ")
    if not tensors:
        return "it has no multi-token-prediction block"
    for name, size in _expected(model).items():
        tensor = tensors.get(name)
        if tensor is None:
            return f"tensor {name} is missing"
        if tensor.shape != size or tensor.type not in TENSOR_TYPES:
            return f"tensor {name} is {tensor.type.name} of shape {tensor.shape}, and should have shape {size}"
    return None


def prediction_tensors(model: ModelFile) -> dict[str, StoredTensor]:
    prefix = f"blk.{model.shape.blocks}."
    stored = {name: tensor for name, tensor in model.file.tensors.items() if name.startswith(prefix)}
    return plain_tensors(model.file, stored, _expected(model))


def joining_weights(model: ModelFile) -> dict[str, list[StoredTensor]]:
    """What the block has besides an ordinary one's weights, under the decoder's names."""
    stored, prefix = prediction_tensors(model), f"blk.{model.shape.blocks}.nextn."
    norms = {"token_norm": "enorm", "hidden_norm": "hnorm", "output_norm": "shared_head_norm"}
    weights = {role: stored[f"{prefix}{name}.weight"] for role, name in norms.items()}
    joint, width = stored[f"{prefix}eh_proj.weight"], model.shape.width
    if width % BLOCK_SIZES[joint.type][0]:
        joint = StoredTensor.from_floats(joint.floats())
    for role, columns in zip(("token_in", "hidden_in"), np.hsplit(joint.data, 2), strict=True):
        weights[role] = replace(joint, shape=(width, width), data=np.ascontiguousarray(columns))
    return {f"next.{role}": [tensor] for role, tensor in weights.items()}


def _expected(model: ModelFile) -> TensorShapes:
    shape = model.shape
    sizes: TensorShapes = {f"nextn.{name}.weight": (shape.width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    sizes["nextn.eh_proj.weight"] = (shape.width, 2 * shape.width)
    joining = {f"blk.{shape.blocks}.{name}": size for name, size in sizes.items()}
    return shape.prediction_layer.tensor_shapes(shape.width, shape.blocks) | joining
