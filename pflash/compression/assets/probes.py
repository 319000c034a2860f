"""The files of the segment probe and of the request probe."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pydantic

from pflash.compression.assets.asset_file import ORIGINAL_BLOCK, AssetFile, Floats
from pflash.compression.selection.scores import SegmentRules
from pflash.config.json_files import describe_problems, read_json_file
from pflash.config.settings import Settings
from pflash.errors import SettingsError

ALL_TURNS_RULE = "cand_v3_latest_human_prev8_plus_all_nonsystem_turns"
SEEDED_RULE = "cand_v5_latest_user_seed_reserve256_postlatest_then_score_fill"
EXTRACTION = "request_runs_v2_minrun2_ge_raw_logit"
QUERY_CAP = 1024
LATER_RESERVE = 256  # of those, for the runs after the latest user message


@dataclass(frozen=True)
class Network:
    epsilon: float
    exact_gelu: bool
    weights: dict[str, Floats]  # under the names in csrc/score/head.h


@dataclass(frozen=True)
class SegmentProbe:
    network: Network  # its outputs: where units start and, if the file says, where sub-units do
    convolutions: list[tuple[Floats, float]]  # per output: taps and bias
    rules: SegmentRules

    def probabilities(self, outputs: Floats) -> Floats:
        """A token's probability looks ahead, which is why it is worked out only once the whole prompt is read."""
        logits = [
            raw + bias + np.correlate(np.pad(raw, len(taps) // 2), taps)
            for raw, (taps, bias) in zip(outputs, self.convolutions, strict=True)
        ]
        return np.asarray(0.5 + 0.5 * np.tanh(np.array(logits) / 2), np.float32)


def _not_nan(value: Any) -> Any:
    value = float(value) if value in ("inf", "-inf") else value
    if value != value:
        raise ValueError("must not be NaN")
    return value


_Count = Annotated[int, pydantic.Field(ge=0)]
_Margin = Annotated[float, pydantic.BeforeValidator(_not_nan)]
_Share = Annotated[_Margin, pydantic.Field(ge=0, le=1)]


class Policy(pydantic.BaseModel):
    """When the request probe abstains. A maximum count of 0 is no bound."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True)

    min_prompt_tokens: _Count = 0
    max_prompt_tokens: _Count = 0
    max_runs: _Count = 0
    recency_pin_tokens: _Count = 0
    min_mean_margin: _Margin = -math.inf
    min_max_margin: _Margin = -math.inf
    min_latest_share: _Share = 0
    max_latest_share: _Share = 1

    def contradiction(self) -> str | None:
        if 0 < self.max_prompt_tokens < self.min_prompt_tokens:
            return "min_prompt_tokens is above max_prompt_tokens"
        return "min_latest_share is above max_latest_share" if self.min_latest_share > self.max_latest_share else None


@dataclass(frozen=True)
class RequestProbe:
    network: Network | None  # the stub has none, and all its logits are 0
    tau: float
    rule: str = ""
    checkpoint: str = ""
    policy: Policy = Policy()  # noqa: RUF009 (it is frozen)
    ranks_sentences: bool = False  # its logits are calibrated for PFLASH_SELECT_QUERY_PARSER=probe

    def overridden(self, settings: Settings) -> "RequestProbe":
        policy = self.policy
        if path := settings.policy_file:
            overrides = read_json_file(path, Policy)
            policy = policy.model_copy(update={key: getattr(overrides, key) for key in overrides.model_fields_set})
            if problem := policy.contradiction():
                raise SettingsError(f"{path}: {problem}")
        if settings.recency_pin is not None:
            policy = policy.model_copy(update={"recency_pin_tokens": settings.recency_pin})
        return replace(self, policy=policy)


def read_segment_probe(asset: AssetFile, tap: int) -> SegmentProbe:
    originals = ("qwen3_5_0_8b_segment_probe_v1", "qwen3_5_0_8b_segment_probe_v2")
    _check_tap(asset, asset.check_schema(*originals), tap)
    shortest = asset.get("min_segment", int, "1 or more", lambda value: value >= 1)
    rules = SegmentRules(
        asset.get("threshold", float, "above 0 and below 1", lambda value: 0 < value < 1),
        shortest,
        asset.get("max_segment", int, "at least min_segment", lambda value: value >= shortest),
        asset.one_of("oversize_split", "best_score", "line_aligned", default="best_score") == "line_aligned",
    )
    taps = len(asset.tensor("conv.weight", None))
    if taps % 2 == 0:
        raise asset.error("conv.weight", f"must have an odd number of taps, not {taps}")
    groups = ["", *(g for g in ("subunit.", "container.") if any(name.startswith(g) for name in asset.tensor_names()))]
    convolutions = [(asset.tensor(f"{g}conv.weight", taps), float(asset.tensor(f"{g}conv.bias", 1)[0])) for g in groups]
    epsilon = asset.get("norm_eps", float, "0 or more", lambda value: 0 <= value < math.inf)
    _network(asset, groups, epsilon, exact_gelu=False)  # the container group is checked, though only a reranker uses it
    used = [group for group in groups if group != "container."]
    return SegmentProbe(_network(asset, used, epsilon, exact_gelu=False), convolutions[: len(used)], rules)


def read_request_probe(asset: AssetFile, tap: int) -> RequestProbe:
    _check_tap(asset, asset.check_schema("qwen3_5_0_8b_request_probe_v1"), tap)
    asset.one_of("extraction_version", EXTRACTION)
    kinds = {key: int if field.annotation is int else float for key, field in Policy.model_fields.items()}
    try:
        policy = Policy.model_validate(
            {key: asset.get(f"policy.{key}", kind) for key, kind in kinds.items() if asset.has(f"policy.{key}")}
        )
    except pydantic.ValidationError as error:
        raise asset.error("policy", f"is not valid: {describe_problems(error)}") from None
    if problem := policy.contradiction():
        raise asset.error("policy", f"is not valid: {problem}")
    return RequestProbe(
        _network(asset, [""], asset.get("norm_eps", float, "above 0", lambda value: 0 < value < math.inf), True),
        asset.get("tau", float, "a number", lambda value: not math.isnan(value)),
        asset.one_of("candidate_rule", ALL_TURNS_RULE, SEEDED_RULE) if asset.has("candidate_rule") else "",
        asset.get("checkpoint_sha256", str, default=""),
        policy,
        asset.get("ranks_sentences", bool, default=False),
    )


def _check_tap(asset: AssetFile, is_original: bool, tap: int) -> None:
    key, block = ("feature_tap", ORIGINAL_BLOCK) if is_original else ("block", asset.get("block", int))
    if block != tap:
        raise asset.error(key, f"means the input of block {block}, but the scoring head's last tap is block {tap}")


def _network(asset: AssetFile, groups: list[str], epsilon: float, exact_gelu: bool) -> Network:
    width = asset.drafter.shape.width
    hidden = asset.tensor("fc1.weight", None, width)
    weights = {
        "norm_weight": asset.tensor("norm.weight", width),
        "norm_bias": asset.tensor("norm.bias", width),
        "hidden_weight": hidden.T,
        "hidden_bias": asset.tensor("fc1.bias", len(hidden)),
        "output_weight": np.stack([asset.tensor(f"{group}fc2.weight", len(hidden)) for group in groups]),
        "output_bias": np.concatenate([asset.tensor(f"{group}fc2.bias", 1) for group in groups]),
    }
    return Network(epsilon, exact_gelu, weights)
