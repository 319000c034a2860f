"""Loads a drafter as far as a head's taps, and the head and its probes beside it."""

from collections.abc import Sequence

import numpy as np

from pflash import _native
from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.probes import Network
from pflash.models.gguf_file import StoredTensor
from pflash.models.loading import as_floats, load_decoder, native_tensors
from pflash.models.model_file import ModelFile
from pflash.models.shape import ModelShape


def real_attention(drafter: ModelFile) -> HeadSpec:
    """What the legacy scorer reads: every head of every full-attention block."""
    heads = tuple(range(drafter.shape.attention.heads))
    return HeadSpec(dict.fromkeys(drafter.shape.attention_blocks, heads), False)


def load_head(
    drafter: ModelFile, spec: HeadSpec, backend: _native.Backend, probes: Sequence[Network] = (), rotary: bool = False
) -> tuple[_native.Decoder, _native.Head]:
    decoder = load_decoder(drafter, backend, stop_at=max(spec.taps))
    taps, probe_shapes = [], []
    weights: dict[str, list[StoredTensor]] = {}
    for index, (block, heads) in enumerate(sorted(spec.taps.items())):
        met = [head // drafter.shape.attention.group for head in heads]
        key_heads = sorted(set(met))
        taps.append(_native.TapShape(block, [key_heads.index(key_head) for key_head in met]))
        weights |= {f"{index}.{role}": parts for role, parts in _tap_weights(drafter, spec, block, key_heads).items()}
    for index, network in enumerate(probes):
        outputs, hidden = np.shape(network.weights["output_weight"])
        probe_shapes.append(_native.ProbeShape(hidden, outputs, network.epsilon, network.exact_gelu))
        weights |= {
            f"probe{index}.{name}": [StoredTensor.from_floats(values)] for name, values in network.weights.items()
        }
    return decoder, _native.Head(decoder, _native.HeadShape(taps, probe_shapes, rotary), native_tensors(weights))


def _tap_weights(drafter: ModelFile, spec: HeadSpec, block: int, key_heads: list[int]) -> dict[str, list[StoredTensor]]:
    prefix, heads = f"blk.{block}.", spec.taps[block]
    stored = {name.removeprefix(prefix): tensor for name, tensor in drafter.tensors.items() if name.startswith(prefix)}
    norms = {"norm": "attn_norm.weight", "query_norm": "attn_q_norm.weight", "key_norm": "attn_k_norm.weight"}
    weights = {role: [stored[name]] for role, name in norms.items() if name in stored}
    if block in spec.projections:
        return weights | {"projection": [StoredTensor.from_floats(rows) for rows in spec.projections[block]]}
    weights["projection"] = _head_rows(
        drafter.shape, stored["attn_q.weight"], stored["attn_k.weight"], heads, key_heads
    )
    if "attn_q.bias" in stored:
        queries, keys = (StoredTensor.from_floats(as_floats(stored[f"attn_{side}.bias"])[:, None]) for side in "qk")
        weights["bias"] = _head_rows(drafter.shape, queries, keys, heads, key_heads)
    return weights


def _head_rows(
    shape: ModelShape, queries: StoredTensor, keys: StoredTensor, heads: tuple[int, ...], key_heads: list[int]
) -> list[StoredTensor]:
    size, query_stride = shape.attention.head_size, shape.attention.query_stride
    return [queries.rows(head * query_stride, head * query_stride + size) for head in heads] + [
        keys.rows(head * size, (head + 1) * size) for head in key_heads
    ]
