"""Which of a drafter's attention heads score a prompt, and how the drafter reads it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pflash import _native
from pflash.config.settings import Settings
from pflash.models.gguf_file import StoredTensor
from pflash.models.loading import as_floats, load_decoder, native_tensors
from pflash.models.model_file import ModelFile
from pflash.models.shape import ModelShape

log = logging.getLogger(__name__)

_USUAL_DEPTH = 15 / 24
# Heads that were not trained to score leave a diffuse background over the whole prompt, which says nothing.
_UNTRAINED: dict[str, Any] = {"fallback_spread": None, "recall_floor": 1.25}


@dataclass(frozen=True)
class HeadSpec:
    taps: dict[int, tuple[int, ...]]  # block -> its query heads that are used
    in_windows: bool
    sharpness: float = 1.0  # mass is raised to this power, so that a few strong tokens outweigh a diffuse background
    lexical_weight: float = 0.7  # the share of the unpinned mass that the question's own words decide
    preferred: Mapping[str, Any] = field(default_factory=dict)  # settings that suit these heads, by field

    def tuned(self, settings: Settings) -> Settings:
        if not settings.self_configured:
            return settings
        preferred = _UNTRAINED | dict(self.preferred)
        return replace(settings, **{name: value for name, value in preferred.items() if name not in settings.user_set})


# By architecture, width, blocks and vocabulary, so that a head holds however the model was converted or quantised.
_KNOWN_HEADS = {
    # SmolLM2-135M. Its retrieval heads match the question's words; from the last token they are near chance.
    ("llama", 576, 30, 49152): HeadSpec(
        {17: (3, 4, 5), 18: (6, 7)},
        True,
        sharpness=1.5,
        preferred={"query_parser": "latest_user", "segment_tokens": 128},
    ),
    ("qwen35", 1024, 24, 248320): HeadSpec({15: tuple(range(8))}, in_windows=False),  # Qwen3.5-0.8B
}


def default_drafter(target: ModelFile | None) -> str:
    if target is not None and target.vocabulary.pre == "smollm":
        return "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    return "hf:unsloth/Qwen3.5-0.8B-GGUF:bf16"


def choose_head(drafter: ModelFile) -> HeadSpec:
    shape = drafter.shape
    known = _KNOWN_HEADS.get((shape.architecture, shape.width, shape.blocks, shape.vocabulary))
    if known and all(not shape.recurrent[block] and max(heads) < shape.heads for block, heads in known.taps.items()):
        return known
    candidates = [block for block, recurrent in enumerate(shape.recurrent) if not recurrent]
    if not candidates:
        raise drafter.file.error("a drafter needs a full-attention block, and this model has none")
    block = min(candidates, key=lambda candidate: abs(candidate - _USUAL_DEPTH * shape.blocks))
    log.warning("no heads are known for this drafter; scoring with all of block %d, which may choose badly", block)
    return HeadSpec({block: tuple(range(shape.heads))}, in_windows=False)


def load_head(drafter: ModelFile, spec: HeadSpec, backend: _native.Backend) -> tuple[_native.Decoder, _native.Head]:
    """Loads the blocks before the last tap, and of each tap only the rows of the chosen heads."""
    decoder = load_decoder(drafter, backend, stop_at=max(spec.taps))
    taps, weights = [], {}
    for index, (block, heads) in enumerate(sorted(spec.taps.items())):
        met = [head // (drafter.shape.heads // drafter.shape.kv_heads) for head in heads]
        key_heads = sorted(set(met))
        taps.append(_native.TapShape(block, [key_heads.index(key_head) for key_head in met]))
        prefix = f"blk.{block}."
        stored = {
            name.removeprefix(prefix): tensor for name, tensor in drafter.tensors.items() if name.startswith(prefix)
        }
        weights[f"{index}.projection"] = _head_rows(
            drafter.shape, stored["attn_q.weight"], stored["attn_k.weight"], heads, key_heads
        )
        if "attn_q.bias" in stored:
            biases = (StoredTensor.from_floats(as_floats(stored[f"attn_{side}.bias"])[:, None]) for side in "qk")
            weights[f"{index}.bias"] = _head_rows(drafter.shape, next(biases), next(biases), heads, key_heads)
        for role, name in (("norm", "attn_norm"), ("query_norm", "attn_q_norm"), ("key_norm", "attn_k_norm")):
            if f"{name}.weight" in stored:
                weights[f"{index}.{role}"] = [stored[f"{name}.weight"]]
    return decoder, _native.Head(decoder, taps, native_tensors(weights))


def _head_rows(
    shape: ModelShape, queries: StoredTensor, keys: StoredTensor, heads: tuple[int, ...], key_heads: list[int]
) -> list[StoredTensor]:
    size, query_stride = shape.head_size, shape.query_width // shape.heads
    return [queries.rows(head * query_stride, head * query_stride + size) for head in heads] + [
        keys.rows(head * size, (head + 1) * size) for head in key_heads
    ]
