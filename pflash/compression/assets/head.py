"""The scoring head's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pflash.compression.assets.asset_file import ORIGINAL_BLOCK, AssetFile, Floats
from pflash.compression.assets.ranker import Ranker, read_ranker
from pflash.config.resolve import parse_value
from pflash.config.settings import TABLE, Settings
from pflash.errors import SettingsError

# What depends on the shape of a head's scores, and so may be calibrated in its file.
_CALIBRATED = ("recall_gate", "recall_floor", "fallback_spread", "adaptive_budget", "query_parser", "segment_tokens")


@dataclass(frozen=True)
class HeadSpec:
    taps: dict[int, tuple[int, ...]]  # block -> its query heads that are used
    in_windows: bool
    sharpness: float = 1.0  # mass is raised to this power, so that a few strong tokens outweigh a diffuse background
    lexical_weight: float = 0  # the share of the unpinned mass that the question's own words decide
    preferred: Mapping[str, Any] = field(default_factory=dict)  # settings that suit these heads, by field
    # By block, in place of the drafter's: the used query heads' rows, then those of the key heads that they meet.
    projections: Mapping[int, tuple[Floats, Floats]] = field(default_factory=dict, compare=False)
    ranker: Ranker | None = field(default=None, compare=False)  # in place of the lexical weight

    def tuned(self, settings: Settings) -> Settings:
        return replace(
            settings, **{name: value for name, value in self.preferred.items() if name not in settings.user_set}
        )


def read_head(asset: AssetFile) -> HeadSpec:
    shape = asset.drafter.shape
    if asset.check_schema("qwen3_5_0_8b_nope_qk_mass_v1"):
        heads = tuple(range(shape.attention.heads))
        return HeadSpec({ORIGINAL_BLOCK: heads}, False, projections={ORIGINAL_BLOCK: _projection(asset, "", heads)})

    blocks = _distinct(asset, "blocks", shape.attention_blocks)
    taps = {block: _distinct(asset, f"blk.{block}.heads", list(range(shape.attention.heads))) for block in blocks}
    trained = [
        block for block in blocks if asset.has(f"blk.{block}.attn_q.weight") or asset.has(f"blk.{block}.attn_k.weight")
    ]
    return HeadSpec(
        taps,
        asset.get("in_windows", bool),
        asset.get("sharpness", float, "above 0 and at most 8", lambda value: 0 < value <= 8, default=1.0),
        asset.get("lexical_weight", float, "from 0 to 1", lambda value: 0 <= value <= 1, default=0.0),
        _calibrated_settings(asset),
        {block: _projection(asset, f"blk.{block}.", taps[block]) for block in trained},
        read_ranker(asset) if asset.has("ranker.features") else None,
    )


def _distinct(asset: AssetFile, key: str, options: list[int]) -> tuple[int, ...]:
    def is_choice(values: list[Any]) -> bool:
        return (
            bool(values)
            and all(type(value) is int and value in options for value in values)
            and len(set(values)) == len(values)
        )

    return tuple(asset.get(key, list, f"a list of different numbers out of {options}", is_choice))


def _projection(asset: AssetFile, prefix: str, heads: tuple[int, ...]) -> tuple[Floats, Floats]:
    shape = asset.drafter.shape
    key_heads = {head // shape.attention.group for head in heads}
    return (
        asset.tensor(f"{prefix}attn_q.weight", len(heads) * shape.attention.head_size, shape.width, half_allowed=True),
        asset.tensor(
            f"{prefix}attn_k.weight", len(key_heads) * shape.attention.head_size, shape.width, half_allowed=True
        ),
    )


def _calibrated_settings(asset: AssetFile) -> dict[str, Any]:
    keys = {name: key for name in _CALIBRATED if asset.has(key := f"default.{TABLE[name].names[0]}")}
    try:
        return {name: parse_value(name, asset.get(key, str), key) for name, key in keys.items()}
    except SettingsError as error:
        raise asset.file.error(str(error)) from None
