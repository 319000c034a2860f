"""The file of the stage-2 combiner."""

import math
from dataclasses import dataclass

import numpy as np

from pflash.compression.assets.asset_file import ORIGINAL_BLOCK, AssetFile, Floats
from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.probes import LATER_RESERVE, QUERY_CAP, SEEDED_RULE, RequestProbe
from pflash.compression.selection.budget import VAGUE_WIDENING
from pflash.models.loading import as_floats

OTHER_FEATURES = 135  # after one for each head
LOGIT_CLAMP = 16.0
PROMOTED_CAP = 512
_EMBEDDING, _HIDDEN, _ORIGINAL_HEADS = 32, 64, 8
FIXED_KEYS: dict[str, object] = {
    "feature_version": "s2_features_v4_lognd8_back_role3_relpos_loglen_s1c16_emb32x4_seedcap1024minusR",
    "assembly_version": "s2_query_v4_reserve256_seed_lookback512_postlatest_pinned",
    "fallback_version": "s2_fallback_v2_budget_x1.5_rawfits",
    "stage1_candidate_rule": SEEDED_RULE,
    "s1_clamp": LOGIT_CLAMP,
    "budget_factor": VAGUE_WIDENING,
    "query_cap": QUERY_CAP,
    "promoted_cap": PROMOTED_CAP,
    "post_reserve": LATER_RESERVE,
    "min_run": 2,
    "hidden": _HIDDEN,
    "embed": _EMBEDDING,
}


@dataclass(frozen=True)
class Combiner:
    layers: dict[str, tuple[Floats, Floats]]  # weight and bias
    drafter_norm: Floats
    rms_epsilon: float
    epsilon: float
    run_threshold: float
    lookback_threshold: float
    vague_threshold: float

    @property
    def heads(self) -> int:
        return len(self.layers["norm"][0]) - OTHER_FEATURES


def layer_sizes(width: int, heads: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("cand", "lat_all", "lat_s1"), (_EMBEDDING, width)) | {
        "norm": (heads + OTHER_FEATURES,),
        "fc1": (_HIDDEN, heads + OTHER_FEATURES),
        "fc2": (_HIDDEN,),
        "msg_fc1": (_EMBEDDING, 2 * width),
        "msg_fc2": (2, _EMBEDDING),
    }


def read_combiner(asset: AssetFile, head: HeadSpec, head_sha256: str, probe: RequestProbe) -> Combiner:
    is_original, shape = asset.check_schema("qwen3_5_0_8b_request_stage2_v3"), asset.drafter.shape
    heads = _ORIGINAL_HEADS if is_original else sum(map(len, head.taps.values()))
    for key, value in (FIXED_KEYS | {"heads": heads, "input_dim": heads + OTHER_FEATURES}).items():
        asset.one_of(key, value)
    asset.one_of("tau_source", "calibration-pool", "dev-provisional")
    asset.one_of("rms_eps", float(np.float32(shape.epsilon)))
    asset.get("head_gguf_sha256", str, f"the head file's, {head_sha256}", head_sha256.__eq__)
    allowed = f"the request probe's checkpoint_sha256, {probe.checkpoint!r}"
    asset.get("stage1_checkpoint_sha256", str, allowed, lambda value: value and value == probe.checkpoint)
    if probe.rule != SEEDED_RULE:
        raise asset.error("stage1_candidate_rule", "is not the request probe's candidate_rule")
    if is_original and shape.attention.heads != heads:
        raise asset.error("heads", f"is {heads}, but the drafter has {shape.attention.heads}")
    if is_original and head.taps != {ORIGINAL_BLOCK: tuple(range(heads))}:
        raise asset.error("heads", f"needs a scoring head that uses all of block {ORIGINAL_BLOCK}, and no other")

    sizes = layer_sizes(shape.width, heads)
    if (
        extra := asset.tensor_names()
        - {"fingerprint"}
        - {f"{name}.{part}" for name in sizes for part in ("weight", "bias")}
    ):
        raise asset.error(min(extra), "is not a tensor of this schema")
    layers = {
        name: (asset.tensor(f"{name}.weight", *size), asset.tensor(f"{name}.bias", 1 if name == "fc2" else size[0]))
        for name, size in sizes.items()
    }
    thresholds = (
        asset.get(key, float, "a number", lambda v: not math.isnan(v)) for key in ("tau2", "tau_lb", "tau_fb")
    )
    return Combiner(
        layers,
        as_floats(asset.drafter.tensors[f"blk.{max(head.taps)}.attn_norm.weight"]),
        shape.epsilon,
        asset.get("norm_eps", float, "above 0", lambda value: 0 < value < math.inf),
        *thresholds,
    )
