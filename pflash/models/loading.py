"""Hands a model file's tensors to the native decoder, under the names in csrc/model/decoder.h."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.models.fp8 import PRECISE, Fp8
from pflash.models.gguf_file import StoredTensor
from pflash.models.model_file import ModelFile
from pflash.models.prediction_block import joining_weights, prediction_tensors
from pflash.models.rope import rope_frequencies
from pflash.models.shape import ModelShape

KvTypes = tuple[str, str]  # of keys and of values
HALVES = ("f16", "f16")
Loader = Callable[[_native.Backend, KvTypes], _native.Decoder]

_FEED_FORWARD = {"ffn_in": ("ffn_gate.weight", "ffn_up.weight"), "ffn_out": ("ffn_down.weight",)}
_ATTENTION = {
    "mixer_in": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "mixer_out": ("attn_output.weight",),
    "bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "query_norm": ("attn_q_norm.weight",),
    "key_norm": ("attn_k_norm.weight",),
}
_DELTA_NET = {
    "mixer_in": ("attn_qkv.weight", "attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight"),
    "mixer_out": ("ssm_out.weight",),
    "decay_rate": ("ssm_a",),
    "decay_bias": ("ssm_dt.bias",),
    "state_norm": ("ssm_norm.weight",),
}


def load_decoder(
    model: ModelFile,
    backend: _native.Backend,
    stop_at: int | None = None,
    kv: KvTypes = HALVES,
    predicts: bool = False,
    fp8: Fp8 = PRECISE,
) -> _native.Decoder:
    return decoder_loader(model, stop_at, predicts, fp8)(backend, kv)


def decoder_loader(model: ModelFile, stop_at: int | None, predicts: bool, fp8: Fp8) -> Loader:
    """For loading the same weights many times, as dry runs do."""
    shape, weights = model.shape, native_tensors(decoder_weights(model, stop_at, predicts))
    layers = [_native_layer(shape, recurrent) for recurrent in shape.recurrent]
    loaded, predictor = len(layers[:stop_at]), _native_layer(shape, False) if predicts else None

    def load(backend: _native.Backend, kv: KvTypes) -> _native.Decoder:
        key_type, value_type = (getattr(_native.KvType, name.upper()) for name in kv)
        spec = _native.DecoderShape(
            shape.vocabulary, shape.width, shape.epsilon, layers, loaded, predictor, key_type, value_type, fp8.native()
        )
        try:
            return _native.Decoder(backend, spec, weights)
        except _native.NativeError as error:
            raise model.file.error(f"cannot be loaded on {backend.description}: {error}") from None

    return load


def decoder_weights(model: ModelFile, stop_at: int | None, predicts: bool) -> dict[str, list[StoredTensor]]:
    """With `stop_at`, only the blocks before that one, and no output head. `predicts` adds the prediction block."""
    shape, stored = model.shape, model.tensors
    recurrent = shape.recurrent[:stop_at]
    weights = {"embedding": [stored["token_embd.weight"]], "frequencies": [_rope_frequencies(model)]}
    if stop_at is None:
        weights |= {
            name: [stored[f"{name}.weight"]] for name in ("output_norm", "output") if f"{name}.weight" in stored
        }
    for block, is_recurrent in enumerate(recurrent):
        weights |= _block_weights(stored, shape, block, str(block), _DELTA_NET if is_recurrent else _ATTENTION)
        if is_recurrent:
            taps_first = as_floats(stored[f"blk.{block}.ssm_conv1d.weight"]).T
            weights[f"{block}.convolution"] = [StoredTensor.from_floats(taps_first)]
    if predicts:
        weights |= joining_weights(model)
        weights |= _block_weights(prediction_tensors(model), shape, shape.blocks, "next", _ATTENTION)
    return weights


def _block_weights(
    stored: Mapping[str, StoredTensor], shape: ModelShape, block: int, name: str, mixer: Mapping[str, tuple[str, ...]]
) -> dict[str, list[StoredTensor]]:
    norms = {"mixer_norm": ("attn_norm.weight",), "ffn_norm": (f"{shape.ffn_norm_name}.weight",)}
    return {
        f"{name}.{role}": [stored[f"blk.{block}.{part}"] for part in parts]
        for role, parts in {**norms, **_FEED_FORWARD, **mixer}.items()
        if f"blk.{block}.{parts[0]}" in stored
    }


def native_tensors(weights: Mapping[str, list[StoredTensor]]) -> dict[str, list[_native.Tensor]]:
    return {
        name: [_native.Tensor(part.data, part.type, len(part.data), part.shape[-1], part.scale) for part in parts]
        for name, parts in weights.items()
    }


def as_floats(tensor: StoredTensor) -> NDArray[np.float32]:
    return tensor.floats()


def _rope_frequencies(model: ModelFile) -> StoredTensor:
    frequencies = rope_frequencies(model.shape)
    if "rope_freqs.weight" in model.tensors:
        frequencies /= as_floats(model.tensors["rope_freqs.weight"])
    return StoredTensor.from_floats(frequencies)


def _native_layer(shape: ModelShape, recurrent: bool) -> _native.LayerShape:
    if recurrent and (delta := shape.delta):
        net = _native.DeltaShape(delta.key_heads, delta.value_heads, delta.key_size, delta.value_size, delta.taps)
        return _native.LayerShape(net, shape.ffn_width)
    sizes = shape.heads, shape.kv_heads, shape.head_size, shape.rotary_size
    attention = _native.AttentionShape(*sizes, shape.architecture == "llama", shape.gated, shape.rope_scaling.gain)
    return _native.LayerShape(attention, shape.ffn_width)
