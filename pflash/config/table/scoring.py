"""The trained files, and how the question is found and scored."""

from dataclasses import dataclass
from pathlib import Path

from pflash.config.table.entry import entry
from pflash.config.values import (
    BOOLEAN,
    FRACTION,
    MARGIN,
    NUMBER,
    PATH,
    POSITIVE,
    choice,
    integer,
    or_off,
    or_word,
)


@dataclass(frozen=True)
class ScoringSettings:
    head_file: Path | None = entry("PFLASH_SCORING_HEAD_GGUF", PATH, None, "A trained scoring head.")
    segment_probe_file: Path | None = entry(
        "PFLASH_SEGMENT_PROBE_GGUF", PATH, None, "A probe that finds where segments start."
    )
    request_probe_file: Path | None = entry(
        "PFLASH_REQUEST_PROBE_GGUF", PATH, None, "A probe that finds the user's own request."
    )
    stage2_file: Path | None = entry(
        "PFLASH_REQUEST_STAGE2_GGUF", PATH, None, "A combiner that adds what the request refers back to."
    )
    reranker_file: Path | None = entry(
        "PFLASH_RERANKER_GGUF", PATH, None, "A reranker for the encoder, in place of the bundled one."
    )
    query_probe: bool = entry(
        "PFLASH_SELECT_QUERY_PROBE", BOOLEAN, "0", "Take the query from the request probe.", release="1"
    )
    probe_stub: bool = entry(
        "PFLASH_SELECT_QUERY_PROBE_STUB", BOOLEAN, "0", "For tests: a request probe that never finds anything."
    )
    policy_file: Path | None = entry(
        "PFLASH_REQUEST_PROBE_POLICY", PATH, None, "A JSON file that overrides when the request probe abstains."
    )
    recency_pin: int | None = entry(
        "PFLASH_SELECT_QUERY_PROBE_RECENCY_PIN",
        integer(0, 4096),
        None,
        "Tokens pinned at the end of the latest user message. Default: the probe's.",
    )
    query_candidates: int = entry(
        "PFLASH_QUERY_CANDIDATES",
        integer(0, 8),
        "0",
        "How many messages contribute their most request-like units as queries.",
        release="1",
    )
    query_pin: int = entry(
        "PFLASH_QUERY_PIN",
        integer(0, 4096),
        "0",
        "Tokens of the latest user message's most request-like units to pin.",
        release="512",
    )
    unit_score: str = entry(
        "PFLASH_QUERY_UNIT_SCORE", choice("max", "mean"), "max", "A unit's score, from its tokens' logits."
    )
    aggregation: str = entry(
        "PFLASH_QUERY_AGG", choice("softmax", "wmax"), "softmax", "Add the weighted masses, or take their largest."
    )
    temperature: float = entry("PFLASH_QUERY_TEMP", POSITIVE, "1", "Of the softmax that weighs the candidates.")
    null_margin: float = entry(
        "PFLASH_QUERY_NULL_MARGIN",
        NUMBER,
        "0",
        "The latest user message is no candidate if its best unit stands out less.",
    )
    extent: float | None = entry(
        "PFLASH_QUERY_EXTENT",
        or_word(NUMBER, "gap"),
        "gap",
        "A query has the units this close to the best, or those above the largest drop.",
    )
    pin_margin: float | None = entry("PFLASH_QUERY_PIN_MARGIN", or_word(MARGIN, "gap"), "gap", "The same for the pin.")
    window_weight: float | None = entry(
        "PFLASH_QUERY_TW",
        or_word(FRACTION, "score"),
        "0.5",
        "The query windows' weight beside the candidates; score makes them one more candidate.",
    )
    end_weight: float = entry("PFLASH_QUERY_END", FRACTION, "0.25", "The weight of the main window's last token.")
    identifier_query: str = entry(
        "PFLASH_EVAL_REF_IDENT_QUERY",
        choice("off", "heur"),
        "off",
        "heur takes the query from the identifiers in the last three turns.",
    )
    fallback_spread: float | None = entry(
        "PFLASH_FALLBACK_SPREAD",
        or_off(NUMBER, "", "0"),
        "off",
        "Serve the raw prompt if a whole-prompt selection's scores are at least this spread out. Heads may choose.",
        release="0.11",
    )
    adaptive_budget: bool = entry(
        "PFLASH_ADAPTIVE_BUDGET",
        BOOLEAN,
        "0",
        "Keep more when relevance is spread out, unless a ratio or a curve is given. A trained head turns it on.",
    )
