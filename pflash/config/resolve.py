"""From flags, the environment and a profile to frozen settings."""

import difflib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pflash.config.settings import TABLE, Settings
from pflash.errors import SettingsError

log = logging.getLogger(__name__)

_BUILD_VARIABLES = {"PFLASH_BACKEND"}
_EMPTY_MEANS_NONE = {"region_tools", "fallback_spread"}


def resolve_settings(
    flags: Mapping[str, str], *, drafter: str | None = None, environment: Mapping[str, str] = os.environ
) -> Settings:
    """`flags` maps field names to text. `drafter` turns compression on and, unlike the flag, stays self-configured."""
    values = _given_values(flags, environment)
    user_set = frozenset(values)
    self_configured = "drafter" not in values
    if drafter is not None:
        values = {"drafter": drafter, "enabled": True} | values
    if "cache_dir" not in values:
        values["cache_dir"] = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pflash"

    if values.get("enabled"):
        _warn_of_unknown_variables(environment)
        if values.setdefault("profile", "release" if self_configured else "builtin") == "release":
            _fill_from_release_profile(values)
        elif "profile" not in user_set:
            log.info(
                "using the built-in defaults; --pflash-profile release keeps more of the prompt, and answers better"
            )
    elif "drafter" in values and "enabled" not in values:
        log.warning("--prefill-drafter has no effect without --pflash on")
    return Settings(**values, self_configured=self_configured, user_set=user_set)


def parse_value(field: str, text: str, source: str) -> Any:
    kind = TABLE[field].kind
    try:
        return kind.parse(text)
    except (ValueError, KeyError):
        raise SettingsError(f"{source} must be {kind.allowed}, not {text!r}") from None


def _given_values(flags: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, Any]:
    values = {field: parse_value(field, text, TABLE[field].flags[0]) for field, text in flags.items()}
    for field, entry in TABLE.items():
        for variable in entry.variables:
            text = environment.get(variable)
            # An empty serving variable means its default; an empty selection variable is a mistake.
            is_selection = variable.startswith("PFLASH_SELECT_") and field != "paragraph_join"
            if field not in values and text is not None and (text or is_selection or field in _EMPTY_MEANS_NONE):
                values[field] = parse_value(field, text, variable)
    return values


def _fill_from_release_profile(values: dict[str, Any]) -> None:
    profile = {field: entry for field, entry in TABLE.items() if entry.release}
    if "keep_ratio" in values and "curve" not in values:
        del profile["curve"]
    kept = [entry.names[0] for field, entry in profile.items() if field in values]
    for field, entry in profile.items():
        values.setdefault(field, entry.kind.parse(entry.release or ""))
    log.info(
        "release profile: filled %d values%s", len(profile) - len(kept), f"; kept {', '.join(kept)}" if kept else ""
    )


def _warn_of_unknown_variables(environment: Mapping[str, str]) -> None:
    known = [variable for entry in TABLE.values() for variable in entry.variables]
    for name in environment:
        if name.startswith("PFLASH_") and name not in known and name not in _BUILD_VARIABLES:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            log.warning("%s is not a setting of this version and has no effect; the nearest is %s", name, nearest)
