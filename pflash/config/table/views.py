"""What a conversation is shown from turn to turn."""

from dataclasses import dataclass

from pflash.config.table.entry import entry
from pflash.config.values import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    SHARE,
    TOOL_NAMES,
    choice,
    integer,
    or_off,
)


@dataclass(frozen=True)
class ViewSettings:
    unified_view: bool = entry(
        "PFLASH_UNIFIED_VIEW", BOOLEAN, "1", "Page long messages one by one. 0 selects the chat view."
    )
    region_tools: tuple[str, ...] = entry(
        "PFLASH_REGION_TOOLS", TOOL_NAMES, "*", "The tools whose results may be paged."
    )
    recall: bool = entry("PFLASH_RECALL", BOOLEAN, "1", "Bring omitted text back when a later turn needs it.")
    recall_gate: float | None = entry(
        "PFLASH_RECALL_GATE",
        or_off(SHARE),
        "0.075",
        "Recall until the omitted text has less than this share of the mass. off fills every cap.",
    )
    recall_floor: float = entry(
        "PFLASH_RECALL_FLOOR",
        NUMBER,
        "0",
        "Only mass above this many times the mean density counts as missing. Without a head file: 1.25.",
    )

    admission: str = entry(
        "PFLASH_ADMISSION",
        choice("length", "cache"),
        "length",
        "Whether the chat view counts all droppable tokens, or only the uncached ones.",
        release="cache",
    )
    chat_view: bool = entry(
        "PFLASH_CHAT_VIEW", BOOLEAN, "1", "The chat view appends to what it served. 0 selects afresh every time."
    )
    chat_recall: bool = entry(
        "PFLASH_CHAT_RECALL", BOOLEAN, "1", "The chat view quotes what a fresh selection would add."
    )
    compress_new_tokens: int = entry(
        "PFLASH_CHAT_COMPRESS_NEW_TOKENS",
        integer(1, cap=2**30),
        "16384",
        "From this length on, the chat view compresses what it appends.",
    )
    rebuild_ratio: float = entry(
        "PFLASH_CHAT_REBUILD_RATIO",
        NUMBER,
        "2",
        "A chat view this many times as long as a fresh selection is rebuilt; 0 means never.",
    )
    rebuild_tokens: int = entry(
        "PFLASH_CHAT_REBUILD_MIN_TOKENS",
        integer(0, cap=2**30),
        "0",
        "A shorter chat view is not rebuilt for that reason.",
        release="65536",
    )
    arrive: bool = entry(
        "PFLASH_ARRIVE",
        BOOLEAN,
        "0",
        "Under cache admission, the chat view compresses a long new tail on its own.",
        release="1",
    )
    agent_paste: bool = entry(
        "PFLASH_AGENT_PASTE",
        BOOLEAN,
        "0",
        "Under cache admission, the chat view compresses a long final user message even in a tool session.",
    )
    hot_messages: int = entry(
        "PFLASH_FREEZE_HOT_WINDOW",
        INTEGER,
        "2",
        "How many of the last messages FlowKV leaves whole; 0 or less means 2.",
    )
