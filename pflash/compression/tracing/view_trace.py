"""The view trace: one JSON line per request, with what was served and why."""

from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np

from pflash.compression.views.scene import Served
from pflash.compression.views.view import Excerpt, text_of
from pflash.errors import SettingsError
from pflash.prompt.chat import Chat
from pflash.runtime.output_files import append, append_or_log, json_line


class ViewTrace:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            append(path, b"")
        except OSError as error:
            raise SettingsError(f"PFLASH_VIEW_TRACE_PATH {path} cannot be written to: {error.strerror}") from None

    def write(self, request_id: str, chat: Chat, raw_tokens: int, served: Served, report: dict[str, Any]) -> None:
        details = {key: value for key, value in report.items() if key != "pflash_fallback"}
        for key in details.keys() & {"unified", "view"}:
            details[key] = details[key] | {"pieces": _pieces(chat, served)}
        record = {
            "schema_version": 3 if "unified" in report else 2,
            "kind": "raw" if served.view.is_raw else "compressed",
            "request_id": request_id,
            "prompt_tokens": raw_tokens,
            "served_tokens": len(served.prompt),
            "served_text": served.prompt.rendering.text.decode(),
            "pflash": details,
        } | {key: report[key] for key in report.keys() & {"pflash_fallback"}}
        append_or_log(self._path, json_line(record))


def _pieces(chat: Chat, served: Served) -> list[list[Any]]:
    """[begin, end, kind, region, turn], covering the served tokens. A region goes by its message's index."""
    view, prompt = served.view, served.prompt
    marks: list[tuple[int, str, int | None, int]] = [(0, "whole", None, 1)]  # from this byte on
    for span in prompt.rendering.spans:
        number = bisect_right(view.turn_ends, span.message) + 1
        position = span.content.begin - span.message_offset
        for piece, is_recalled in view.pieces(chat, span.message):
            kind, region = "note", None
            if isinstance(piece, Excerpt):
                kind = "recall" if is_recalled else "kept" if span.message in view.shortened else "whole"
                region = None if kind == "whole" else piece.message
            marks.append((min(max(position, span.content.begin), span.content.end), kind, region, number))
            position += len(text_of(piece, chat))
        marks.append((span.content.end, "whole", None, number))

    edges = [*np.searchsorted(prompt.offsets, [mark[0] for mark in marks]).tolist(), len(prompt)]
    pieces: list[list[Any]] = []
    for begin, end, (_, *label) in zip(edges, edges[1:], marks, strict=False):
        if pieces and pieces[-1][2:] == label:
            pieces[-1][1] = end
        elif begin < end:
            pieces.append([begin, end, *label])
    return pieces
