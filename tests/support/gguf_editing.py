import os
from dataclasses import replace

import gguf
import numpy as np

from pflash.models.gguf_file import GgufFile, StoredTensor, row_bytes
from pflash.models.shape import tensor_shapes
from pflash.models.shape_metadata import shape_metadata
from pflash_tools.synth import CHAT_TEMPLATE, synthetic_vocabulary


def rewrite(source, target, metadata=None, tensors=None):
    """Copies a GGUF with the `gguf` package's writer. A value of None removes a key or a tensor."""
    file = GgufFile(source)
    keys = file.metadata | (metadata or {})
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (file.tensors | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, np.array(tensor.data).reshape(*tensor.shape[:-1], -1), raw_dtype=tensor.type)
    finish(writer)
    return target


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def dequantized(source, target):
    """The same model in F32, as the `gguf` package decodes it."""
    stored = GgufFile(source).tensors
    floats = {name: gguf.dequantize(tensor.data, tensor.type).reshape(tensor.shape) for name, tensor in stored.items()}
    return rewrite(source, target, tensors={name: StoredTensor.from_floats(values) for name, values in floats.items()})


def header_only(path, shape, kind):
    """A file of the full size whose tensors are a hole, and so take no room."""
    writer, size = gguf.GGUFWriter(path, shape.architecture), 0
    keys = shape_metadata(shape) | synthetic_vocabulary(replace(shape, vocabulary=512)).metadata()
    for key, value in (keys | {"tokenizer.chat_template": CHAT_TEMPLATE}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, dimensions in tensor_shapes(shape).items():
        stored_as = kind if dimensions[-1] % 256 == 0 and len(dimensions) == 2 else gguf.GGMLQuantizationType.F32
        count = int(np.prod(dimensions[:-1])) * row_bytes(stored_as, dimensions[-1])
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), count, raw_dtype=stored_as)
        size += count + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size)
    return path
