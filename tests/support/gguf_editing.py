import gguf
import numpy as np

from pflash.models.gguf_file import GgufFile, StoredTensor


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
