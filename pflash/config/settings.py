"""The one table of settings. Parsing, both profiles, --help and docs/settings.md all come from it."""

import json
from dataclasses import dataclass, fields

from pflash.config.table.engine import EngineSettings
from pflash.config.table.entry import Entry
from pflash.config.table.scoring import ScoringSettings
from pflash.config.table.selection import SelectionSettings
from pflash.config.table.serving import ServingSettings
from pflash.config.table.views import ViewSettings


@dataclass(frozen=True)
class _ShapingViews(ViewSettings, ScoringSettings, SelectionSettings):
    """These are part of a saved view's identity. A dataclass takes the fields of its last base first."""


@dataclass(frozen=True)
class Settings(_ShapingViews, EngineSettings, ServingSettings):
    # Worked out while resolving.
    user_set: frozenset[str] = frozenset()  # field names
    stands_alone: bool = False  # no turn follows, and the chat comes back with its gaps marked, but without notes
    retired: tuple[tuple[str, bool], ...] = ()  # switches that were given and no longer exist; see `view_fingerprint`

    @property
    def scorer_in_use(self) -> str:
        return "legacy" if self.mode is None or self.legacy_scorer else self.scorer

    @property
    def api_keys(self) -> list[str]:
        return self.api_key.get_secret_value().split() if self.api_key else []

    @property
    def catches_up(self) -> bool:
        return self.catch_up and self.cache_slots > 0 and not self.upstream

    @property
    def ratio_is_explicit(self) -> bool:
        return not self.user_set.isdisjoint({"keep_ratio", "curve"})

    @property
    def uses_unified_view(self) -> bool:
        return self.unified_view and self._selects_segments_by_head

    @property
    def uses_experiments(self) -> bool:
        is_usual = self.uses_unified_view and self.identifier_query == "off"
        return not is_usual or any((self.probe_stub, self.stage2_file, self.grid_file))

    @property
    def _selects_segments_by_head(self) -> bool:
        return self.scorer_in_use == "head" and self.strategy == "segments"


_NO_EFFECT_ON_VIEWS = {"enabled", "drafter", "skip_park", "fail_closed", "safeguards"}  # a view records the last
TABLE: dict[str, Entry] = {item.name: item.metadata["entry"] for item in fields(Settings) if item.metadata}
SHAPING_VIEWS = [item.name for item in fields(_ShapingViews)]
COMMON = {  # what --help shows, by topic
    "serving": ("host", "port", "model_name", "api_key", "inspect"),
    "compression": ("enabled", "drafter", "threshold", "keep_ratio"),
    "memory and speed": ("device", "max_context", "memory_limit", "parallel", "speculator", "disk_folder"),
    "in front of another server": ("upstream", "upstream_key", "upstream_model"),
}


def view_fingerprint(settings: Settings) -> str:
    """Names only what the user chose, so that it stays the same when a later release adds settings.

    Saved views are filed under it, so it still has what 0.1.0 put in and what no longer shapes a view: whether the
    drafter was named, and the retired switches.
    """
    chosen = {
        name: getattr(settings, name) for name in SHAPING_VIEWS if name in settings.user_set - _NO_EFFECT_ON_VIEWS
    }
    return json.dumps(
        ["drafter" not in settings.user_set, chosen | dict(settings.retired)], sort_keys=True, default=str
    )
