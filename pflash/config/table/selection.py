"""Whether a prompt is compressed, how far, and how its segments are chosen."""

from dataclasses import dataclass

from pflash.config.table.entry import entry
from pflash.config.values import (
    BOOLEAN,
    CURVE,
    FRACTION,
    MODEL,
    ON_OFF,
    RATIO,
    Curve,
    choice,
    integer,
    or_off,
)


@dataclass(frozen=True)
class SelectionSettings:
    enabled: bool = entry("--pflash", ON_OFF, "off", "Compress long prompts.")
    drafter: str | None = entry(
        "--prefill-drafter", MODEL, None, "The model that scores the prompt. Default: the one for the target's family."
    )
    encoder: str | None = entry(
        "--prefill-encoder PFLASH_ENCODER",
        or_off(MODEL),
        "hf:ibm-granite/granite-embedding-107m-multilingual",
        "The model that judges requests, ranks by meaning and serves embeddings. Without one, prose stays whole.",
    )
    profile: str | None = entry(
        "--pflash-profile",
        choice("builtin", "release"),
        None,
        "Which column of defaults applies. Default: release.",
    )
    threshold: int = entry(
        "--prefill-threshold",
        integer(0),
        "32000",
        "Compress from this many droppable tokens on. Default: 16384, or a quarter of the context if that is less.",
        release="16384",
    )
    keep_ratio: float = entry(
        "--prefill-keep-ratio",
        RATIO,
        "0.05",
        "The share of unpinned tokens to keep. Default: the profile's curve decides.",
    )
    curve: Curve | None = entry(
        "--prefill-curve",
        CURVE,
        None,
        "The keep ratio by prompt length, linear between points. It wins over the ratio.",
        release="16384:0.315 32768:0.270 65536:0.270 120000:0.225",
    )
    skip_park: bool = entry(
        "--prefill-skip-park",
        BOOLEAN,
        "0",
        "Never take the target off the GPU for scoring. Without this, it leaves only if both models do not fit.",
    )
    fail_closed: bool = entry(
        "PFLASH_FAIL_CLOSED", BOOLEAN, "0", "Answer a failed compression with an error, not from the raw prompt."
    )
    safeguards: bool = entry(
        "PFLASH_SAFEGUARDS",
        BOOLEAN,
        "0",
        "Drop text only if the request does not need it. 0 takes every request for a lookup, and keeps by score alone.",
        release="1",
    )
    skeleton_tokens: int = entry(
        "PFLASH_CHAT_SKELETON_TOKENS",
        integer(0, cap=2**20),
        "256",
        "User and assistant messages up to this length are kept whole.",
    )
    history_queries: int = entry(
        "PFLASH_CHAT_HISTORY_QUERIES", integer(0, cap=8), "3", "How many earlier questions also score the prompt."
    )
    mode: str | None = entry(
        "PFLASH_SELECT_MODE",
        choice("budget_only", "top_p", "top_k"),
        None,
        "Turns strict selection on, and says what ends it besides the budget. Unset: legacy selection.",
        release="budget_only",
    )
    segments: str = entry(
        "PFLASH_SELECT_SEGMENTS",
        choice("auto", "fixed", "probe"),
        "auto",
        "auto uses the segment probe if it finds boundaries; else the text's own ends (built-in: a grid, as fixed).",
        release="probe",
    )
    top_p: float = entry("PFLASH_SELECT_TOP_P", RATIO, "0.95", "The share of the optional scores at which top_p ends.")
    top_k: int | None = entry("PFLASH_SELECT_TOPK", integer(1), None, "How many optional segments top_k keeps.")
    scorer: str = entry(
        "PFLASH_SELECT_SCORER",
        choice("head", "legacy", "split"),
        "head",
        "The attention-mass head, the drafter's real attention, or one after the other.",
    )
    split: float = entry("PFLASH_SELECT_SPLIT", FRACTION, "0.5", "The head's share of the budget under split.")
    legacy_scorer: bool = entry("PFLASH_QWEN35_LEGACY_SCORER", BOOLEAN, "0", "The same as the legacy scorer.")
    anchor_radius: int | None = entry(
        "PFLASH_COMPRESS_ANCHOR_RADIUS",
        integer(0),
        None,
        "Legacy selection: chunks kept on either side of an anchor. Default: 2, 4 or 8, by length.",
    )
    anchor_hits: int | None = entry(
        "PFLASH_COMPRESS_MAX_ANCHOR_HITS",
        integer(0),
        None,
        "Legacy selection: a phrase found more often is no anchor. Default: 8, 16 or 32, by length.",
    )
    strategy: str = entry(
        "PFLASH_SELECT_STRATEGY",
        choice("segments", "fold"),
        "segments",
        "fold completes the best segments to their functions, records or sections.",
    )
    fold_anchors: int = entry("PFLASH_SELECT_FOLD_K", integer(1), "20", "How many segments fold completes.")
    fold_cap: int = entry("PFLASH_SELECT_FOLD_CAP", integer(1), "1500", "The longest block that fold keeps whole.")
    fold_head: int = entry("PFLASH_SELECT_FOLD_HEAD", integer(0), "150", "What it keeps of a longer one.")
    fold_paragraphs: bool = entry(
        "PFLASH_SELECT_FOLD_PARAGRAPHS", BOOLEAN, "1", "Paragraphs are blocks, in text without records or headings."
    )
    segment_tokens: int | None = entry(
        "PFLASH_SELECT_CHUNK_SIZE",
        integer(1),
        None,
        "The longest segment. Built-in: 128 under 500 prompt tokens, 512 under 3000, else 1024.",
        release="256",
    )
    segment_score: str = entry(
        "PFLASH_SELECT_SCORE",
        choice("auto", "sum", "density"),
        "auto",
        "Rank segments by their mass, or by mass per token. auto is sum on a grid, else density.",
        release="density",
    )
    paragraph_join: bool = entry(
        "PFLASH_SELECT_PARAGRAPH_JOIN", BOOLEAN, "1", "Put a blank line where text was left out.", release="0"
    )
    query_tokens: int = entry(
        "PFLASH_SELECT_QUERY_TOKENS",
        integer(1, 512),
        "8",
        "How much of the end of a user turn is its question.",
        release="128",
    )
    query_parser: str = entry(
        "PFLASH_SELECT_QUERY_PARSER",
        choice("arbitrary_tail", "latest_user", "probe"),
        "arbitrary_tail",
        "The prompt's last token, the end of the latest user turn, or what the request probe finds. Assets may choose.",
    )
    query_head: bool = entry(
        "PFLASH_SELECT_QUERY_HEAD",
        BOOLEAN,
        "0",
        "The prose before and after pasted material also scores the prompt.",
        release="1",
    )
    query_head_tokens: int = entry(
        "PFLASH_SELECT_QUERY_HEAD_TOKENS", integer(2, 512), "256", "The cap on the prose before."
    )
    query_tail_tokens: int = entry(
        "PFLASH_SELECT_QUERY_TAIL_TOKENS", integer(2, 512), "256", "The cap on the prose after."
    )
