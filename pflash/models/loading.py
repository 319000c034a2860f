"""Hands a model file's tensors to the native decoder, under the names in csrc/model/stage.h."""

from collections.abc import Callable, Mapping
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.models.block_draft import BlockDraftFile
from pflash.models.fp8 import PRECISE, Fp8
from pflash.models.gguf_file import StoredTensor
from pflash.models.layers import DeltaNet, Experts, Layer, NormedNetwork, Roles
from pflash.models.model_file import ModelFile
from pflash.models.prediction_block import joining_weights, prediction_tensors
from pflash.models.rope import plain_frequencies, rope_frequencies
from pflash.models.shape import ModelShape

KvTypes = tuple[str, str]  # of keys and of values
HALVES = ("f16", "f16")
Loader = Callable[[_native.Backend | _native.Placement, KvTypes], _native.Decoder]


def load_decoder(
    model: ModelFile,
    where: _native.Backend | _native.Placement,
    stop_at: int | None = None,
    kv: KvTypes = HALVES,
    predicts: bool = False,
    fp8: Fp8 = PRECISE,
    draft: BlockDraftFile | None = None,
) -> _native.Decoder:
    return decoder_loader(model, stop_at, predicts, fp8, draft)(where, kv)


def decoder_loader(
    model: ModelFile, stop_at: int | None, predicts: bool, fp8: Fp8, draft: BlockDraftFile | None = None
) -> Loader:
    """For loading the same weights many times, as dry runs do."""
    shape, weights = (
        model.shape,
        native_tensors(decoder_weights(model, stop_at, predicts) | (draft.weights() if draft else {})),
    )
    layers = [_native_layer(shape, layer) for layer in shape.layers]
    loaded, predictor = len(layers[:stop_at]), _native_layer(shape, shape.prediction_layer) if predicts else None

    def load(where: _native.Backend | _native.Placement, kv: KvTypes) -> _native.Decoder:
        key_type, value_type = (getattr(_native.KvType, name.upper()) for name in kv)
        spec = _native.DecoderShape(
            shape.vocabulary,
            shape.width,
            shape.epsilon,
            layers,
            loaded,
            predictor,
            key_type,
            value_type,
            fp8.native(),
            shape.logit_cap,
            shape.input_width,
            draft.shape.native() if draft else None,
        )
        placement = where if isinstance(where, _native.Placement) else _native.Placement([where])
        try:
            return _native.Decoder(placement, spec, weights)
        except _native.NativeError as error:
            raise model.file.error(f"cannot be loaded: {error}") from None

    return load


def decoder_weights(model: ModelFile, stop_at: int | None, predicts: bool) -> dict[str, list[StoredTensor]]:
    """With `stop_at`, only the blocks before that one, and no output head. `predicts` adds the prediction block."""
    shape, stored = model.shape, model.tensors
    weights = {"embedding": [stored["token_embd.weight"]], "frequencies": [_rope_frequencies(model)]}
    if sliding := shape.sliding_attention:
        frequencies = plain_frequencies(shape.window_rope_base, sliding.rotary_size)
        weights["window_frequencies"] = [StoredTensor.from_floats(frequencies)]
    if shape.input_width:
        weights |= {role: [stored[name] for name in parts] for role, parts in shape.input_roles.items()}
        weights["inputs.ones"] = [StoredTensor.from_floats(np.ones(shape.width))]
    if stop_at is None:
        weights |= {
            name: [stored[f"{name}.weight"]] for name in ("output_norm", "output") if f"{name}.weight" in stored
        }
    for block, layer in enumerate(shape.layers[:stop_at]):
        weights |= _block_weights(stored, layer.roles(shape.width), block, str(block))
    if predicts:
        weights |= joining_weights(model)
        weights |= _block_weights(
            prediction_tensors(model), shape.prediction_layer.roles(shape.width), shape.blocks, "next"
        )
    return weights


def _block_weights(
    stored: Mapping[str, StoredTensor], roles: Roles, block: int, name: str
) -> dict[str, list[StoredTensor]]:
    weights = {role: [stored[f"blk.{block}.{part}"] for part in parts] for role, parts in roles.items()}
    if "convolution" in weights:  # the kernels want its taps first
        weights["convolution"] = [StoredTensor.from_floats(weights["convolution"][0].floats().T)]
    return {f"{name}.{role}": parts for role, parts in weights.items()}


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


def _native_experts(spec: Experts) -> _native.ExpertShape:
    return _native.ExpertShape(spec.count, spec.chosen, spec.hidden, spec.shared_hidden)


def _native_layer(shape: ModelShape, layer: Layer) -> _native.LayerShape:
    mixer, spec = layer.mixer, layer.feed_forward
    feed_forward: int | _native.ExpertShape | _native.NormedNetworkShape = spec.hidden
    if isinstance(spec, Experts):
        feed_forward = _native_experts(spec)
    if isinstance(spec, NormedNetwork):
        feed_forward = _native.NormedNetworkShape(spec.hidden, _native_experts(spec.experts) if spec.experts else None)
    if isinstance(mixer, DeltaNet):
        return _native.LayerShape(_native.DeltaShape(**asdict(mixer)), feed_forward)
    sizes = mixer.heads, mixer.kv_heads, mixer.head_size, mixer.rotary_size
    attention = _native.AttentionShape(
        *sizes,
        mixer.adjacent_pairs,
        mixer.gated,
        1 if mixer.window else shape.rope_scaling.gain,
        mixer.window,
        getattr(_native.Projects, mixer.projects.upper()),
        mixer.norms_values,
        mixer.sees_ahead,
    )
    return _native.LayerShape(attention, feed_forward)
