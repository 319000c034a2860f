"""The one table of settings. Parsing, both profiles, --help and docs/settings.md all come from it."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pflash.config.values import BOOLEAN, CURVE, DEVICE, MODEL, ON_OFF, PATH, RATIO, TEXT, Curve, Kind, choice, integer


@dataclass(frozen=True)
class Entry:
    names: tuple[str, ...]  # flags and variables; a flag wins
    kind: Kind[Any]
    builtin: str | None  # spelled as a user would; None means that `help` says what happens
    release: str | None
    help: str

    @property
    def flags(self) -> list[str]:
        return [name for name in self.names if name.startswith("--")]

    @property
    def variables(self) -> list[str]:
        return [name for name in self.names if not name.startswith("--")]


def _entry(names: str, kind: Kind[Any], builtin: str | None, help: str, release: str | None = None) -> Any:
    default = None if builtin is None else kind.parse(builtin)
    return field(default=default, metadata={"entry": Entry(tuple(names.split()), kind, builtin, release, help)})


@dataclass(frozen=True)
class Settings:
    host: str = _entry("--host", TEXT, "127.0.0.1", "The address to listen on.")
    port: int = _entry("--port", integer(0, 65535), "8080", "The port to listen on; 0 picks a free one.")
    model_name: str = _entry("--model-name", TEXT, "luce", "The model's name in replies.")
    max_context: int | None = _entry(
        "--max-ctx",
        integer(16),
        None,
        "Served prompt plus reply, in tokens. Default: the most that the model and free memory allow.",
    )
    max_raw_tokens: int = _entry("--max-raw-tokens", integer(1), "1048576", "The longest prompt that is compressed.")
    default_max_tokens: int = _entry(
        "--default-max-tokens --max-tokens", integer(1), "16000", "The reply limit of a request that names none."
    )
    chat_template_file: Path | None = _entry(
        "--chat-template-file", PATH, None, "A Jinja template to use in place of the model's own."
    )
    chunk: int | None = _entry(
        "--chunk", integer(1, 65536), None, "Tokens per prefill pass. Default: 8192 on a GPU, 512 on the CPU."
    )
    device: str = _entry("--target-device LUCE_TARGET_DEVICE", DEVICE, "auto", "Where the target and the drafter run.")
    threads: int | None = _entry("--threads", integer(1, 1024), None, "CPU threads. Default: one per physical core.")
    cache_dir: Path = _entry(
        "PFLASH_CACHE_DIR", PATH, None, "Where converted models are kept. Default: pflash in the XDG cache folder."
    )

    enabled: bool = _entry("--pflash", ON_OFF, "off", "Compress long prompts.")
    drafter: str | None = _entry(
        "--prefill-drafter", MODEL, None, "The model that scores the prompt. Default: the one for the target's family."
    )
    profile: str | None = _entry(
        "--pflash-profile",
        choice("builtin", "release"),
        None,
        "Which defaults apply. Default: builtin with --prefill-drafter, else release.",
    )
    threshold: int = _entry(
        "--prefill-threshold",
        integer(0),
        "32000",
        "Compress from this many droppable tokens on. Self-configured, the default is at most context / 4.",
        release="16384",
    )
    keep_ratio: float = _entry(
        "--prefill-keep-ratio", RATIO, "0.05", "The share of unpinned tokens to keep. It replaces the profile's curve."
    )
    curve: Curve | None = _entry(
        "--prefill-curve",
        CURVE,
        None,
        "The keep ratio by prompt length, linear between points. It wins over the ratio.",
        release="16384:0.315 32768:0.270 65536:0.270 120000:0.225",
    )
    skip_park: bool = _entry(
        "--prefill-skip-park",
        BOOLEAN,
        "0",
        "Keep the target on the GPU while scoring. It always stays; without this flag, startup warns of that.",
    )
    fail_closed: bool = _entry(
        "PFLASH_FAIL_CLOSED", BOOLEAN, "0", "Answer a failed compression with an error, not from the raw prompt."
    )
    skeleton_tokens: int = _entry(
        "PFLASH_CHAT_SKELETON_TOKENS",
        integer(0, cap=2**20),
        "256",
        "User and assistant turns up to this length are kept whole.",
    )
    history_queries: int = _entry(
        "PFLASH_CHAT_HISTORY_QUERIES", integer(0, cap=8), "3", "How many earlier questions also score the prompt."
    )
    mode: str = _entry(
        "PFLASH_SELECT_MODE",
        choice("budget_only"),
        "budget_only",
        "Segments are kept, best first, until the budget is spent.",
    )
    segments: str = _entry(
        "PFLASH_SELECT_SEGMENTS",
        choice("auto", "fixed"),
        "auto",
        "Self-configured, auto cuts at paragraph, line and sentence ends. Otherwise the cuts are a fixed grid.",
    )
    segment_tokens: int | None = _entry(
        "PFLASH_SELECT_CHUNK_SIZE",
        integer(1),
        None,
        "The longest segment. Built-in: 128 under 500 prompt tokens, 512 under 3000, else 1024.",
        release="256",
    )
    segment_score: str = _entry(
        "PFLASH_SELECT_SCORE",
        choice("auto", "sum", "density"),
        "auto",
        "Rank segments by their mass, or by mass per token. auto is sum on a grid, else density.",
        release="density",
    )
    paragraph_join: bool = _entry(
        "PFLASH_SELECT_PARAGRAPH_JOIN", BOOLEAN, "1", "Put a blank line where text was left out.", release="0"
    )
    query_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_TOKENS",
        integer(1, 512),
        "8",
        "How much of the end of a user turn is its question.",
        release="128",
    )
    query_parser: str = _entry(
        "PFLASH_SELECT_QUERY_PARSER",
        choice("arbitrary_tail", "latest_user"),
        "arbitrary_tail",
        "The main query: the prompt's last token, or the end of the latest user turn. A head may prefer one.",
    )
    query_head: bool = _entry(
        "PFLASH_SELECT_QUERY_HEAD",
        BOOLEAN,
        "0",
        "The prose before and after pasted material also scores the prompt.",
        release="1",
    )
    query_head_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_HEAD_TOKENS", integer(2, 512), "256", "The cap on the prose before."
    )
    query_tail_tokens: int = _entry(
        "PFLASH_SELECT_QUERY_TAIL_TOKENS", integer(2, 512), "256", "The cap on the prose after."
    )

    # Worked out while resolving.
    self_configured: bool = False  # pflash chose the drafter and its defaults
    user_set: frozenset[str] = frozenset()  # field names


TABLE: dict[str, Entry] = {item.name: item.metadata["entry"] for item in fields(Settings) if item.metadata}
