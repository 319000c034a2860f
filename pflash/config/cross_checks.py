"""Which settings need, or exclude, which others."""

import logging
from collections.abc import Iterator

from pflash.config.settings import TABLE, Settings
from pflash.errors import SettingsError

log = logging.getLogger(__name__)

_QUERY_TUNING = ("unit_score", "aggregation", "temperature", "null_margin", "extent", "pin_margin")
_NEED_A_TARGET = (
    "chunk",
    "cache_slots",
    "cache_mib",
    "disk_least_tokens",
    "answer_tokens",
    "key_type",
    "value_type",
    "fp8_prefill",
    "fp8_weights",
    "speculator",
    "metadata",
    "draft",
    "projector",
    "image_least_tokens",
    "image_most_tokens",
)
_STRICT_HEAD = "PFLASH_SELECT_MODE and the head scorer"


def cross_check(settings: Settings) -> None:
    for field, is_met, need in _needs(settings):
        if not is_met:
            raise SettingsError(f"{TABLE[field].names[0]} needs {need}")
    for fields, is_in_use, need in _idle_unless(settings):
        for field in settings.user_set.intersection(fields.split()):
            if not is_in_use:
                log.warning("%s has no effect without %s", TABLE[field].names[0], need)


def check_serving(settings: Settings) -> None:
    if settings.draft_device and (settings.draft_device == "cpu") != settings.device.startswith("cpu"):
        raise SettingsError("--draft-device needs a --target-device of the same kind")
    if settings.default_grammar and settings.default_schema is not None:
        raise SettingsError("--default-grammar cannot be combined with --default-json-schema")
    if settings.lazy_draft and settings.residency != "request-scoped":
        raise SettingsError(f"--lazy-draft contradicts --draft-residency {settings.residency}")
    guesses_by_model = settings.draft or settings.speculator == "draft"
    for field in settings.user_set & {"draft_device", "residency", "lazy_draft"} if not settings.enabled else ():
        if not (field == "draft_device" and guesses_by_model):
            log.warning("%s has no effect without --pflash on", TABLE[field].names[0])
    if settings.draft and settings.speculator not in ("auto", "draft"):
        log.warning("--draft has no effect with --speculator %s", settings.speculator)
    if "catch_up" in settings.user_set and settings.catch_up and not settings.catches_up:
        log.warning("--catch-up has no effect with --prefill-upstream-base or --prefix-cache-slots 0")
    if settings.upstream and not settings.enabled:
        raise SettingsError("--prefill-upstream-base needs --pflash on")
    for field in settings.user_set.intersection(
        _NEED_A_TARGET if settings.upstream else ("upstream_key", "upstream_model")
    ):
        log.warning(
            "%s has no effect %s --prefill-upstream-base",
            TABLE[field].names[0],
            "with" if settings.upstream else "without",
        )


def _needs(s: Settings) -> Iterator[tuple[str, object, str]]:
    """For each setting that is in force: whether it has what it needs, and what that is."""
    by_head = s.scorer_in_use == "head"
    if s.head_file:
        yield "head_file", s.mode, "PFLASH_SELECT_MODE"
    if s.query_head:
        yield "query_head", s.mode, "PFLASH_SELECT_MODE"
    if s.segments == "probe":
        yield "segments", s.segment_probe_file, "PFLASH_SEGMENT_PROBE_GGUF in order to be probe"
    if s.mode == "top_k":
        yield "mode", s.top_k, "PFLASH_SELECT_TOPK in order to be top_k"
        yield "mode", s.scorer_in_use != "split", "another PFLASH_SELECT_SCORER than split in order to be top_k"
    if s.strategy == "fold":
        yield "strategy", s.mode == "budget_only" and by_head, "PFLASH_SELECT_MODE=budget_only and the head scorer"
        yield "fold_head", s.fold_head <= s.fold_cap, "to be at most PFLASH_SELECT_FOLD_CAP"
    if s.identifier_query == "heur":
        yield "identifier_query", by_head, _STRICT_HEAD
        yield "identifier_query", not s.query_probe, "PFLASH_SELECT_QUERY_PROBE to be 0"
    if s.query_probe:
        yield "query_probe", by_head, _STRICT_HEAD
        yield "query_probe", s.request_probe_file or s.probe_stub, "PFLASH_REQUEST_PROBE_GGUF, or the stub"
    if s.stage2_file:
        yield (
            "stage2_file",
            s.head_file and s.request_probe_file,
            "PFLASH_SCORING_HEAD_GGUF and PFLASH_REQUEST_PROBE_GGUF",
        )
        yield "stage2_file", s.query_probe and not s.probe_stub, "PFLASH_SELECT_QUERY_PROBE=1, without the stub"
    for field in ("query_candidates", "query_pin", "grid_file"):
        if getattr(s, field):
            yield field, s.query_probe, "PFLASH_SELECT_QUERY_PROBE=1"
            yield field, s.segment_probe_file, "PFLASH_SEGMENT_PROBE_GGUF"
            yield field, not s.stage2_file, "PFLASH_REQUEST_STAGE2_GGUF to be unset"
    if s.grid_file:
        yield "grid_file", s.grid_output, "PFLASH_QUERY_GRID_OUT"
    for field in s.user_set.intersection(_QUERY_TUNING):
        yield field, s.query_candidates or s.query_pin, "PFLASH_QUERY_CANDIDATES or PFLASH_QUERY_PIN above 0"
    for field in s.user_set & {"window_weight", "end_weight"}:
        yield field, s.query_candidates, "PFLASH_QUERY_CANDIDATES above 0"
    yield "window_weight", (s.window_weight or 0) + s.end_weight < 1, "to be below 1 together with PFLASH_QUERY_END"
    if s.drafter_device:
        kind = s.device.partition(",")[0].partition(":")[0]
        same_kind = kind != "auto" and kind == s.drafter_device.partition(":")[0]
        yield "drafter_device", same_kind, "an explicit --target-device of the same kind"


def _idle_unless(s: Settings) -> list[tuple[str, object, str]]:
    return [
        ("scorer segments segment_tokens segment_score query_parser selection_trace", s.mode, "PFLASH_SELECT_MODE"),
        ("anchor_radius anchor_hits hot_messages", not s.mode, "legacy selection, which has no PFLASH_SELECT_MODE"),
        ("top_p", s.mode == "top_p", "PFLASH_SELECT_MODE=top_p"),
        ("top_k", s.mode == "top_k", "PFLASH_SELECT_MODE=top_k"),
        ("split", s.scorer_in_use == "split", "PFLASH_SELECT_SCORER=split"),
        ("head_file segment_probe_file", s.scorer_in_use != "legacy", "the head or the split scorer"),
        ("fold_anchors fold_cap fold_head fold_paragraphs", s.strategy == "fold", "PFLASH_SELECT_STRATEGY=fold"),
        (
            "request_probe_file probe_stub policy_file recency_pin feature_trace",
            s.query_probe,
            "PFLASH_SELECT_QUERY_PROBE=1",
        ),
        ("trace_logits", s.query_probe and s.selection_trace, "the query probe and PFLASH_TRACE_PATH"),
        ("stage2_trace", s.stage2_file, "PFLASH_REQUEST_STAGE2_GGUF"),
        ("fp8_head", s.fp8_weights, "--fp8-weights"),
        ("fp8_linear_attention fp8_scales", s.fp8_weights or s.fp8_prefill, "--fp8-weights or --fp8-prefill on"),
        ("grid_output oracle_folder", s.grid_file, "PFLASH_QUERY_GRID"),
    ]
