"""Applies each kind's rule to a message."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pflash.compression.material import repetition, rows
from pflash.compression.material.folds import Fold
from pflash.compression.material.origin import Origin
from pflash.compression.material.sheet import Numbers, Sheet
from pflash.compression.material.stretches import Kind, Survey
from pflash.compression.material.wording import Wording
from pflash.compression.views.layout import Layout
from pflash.prompt.prompt import Span

Fate = Literal["needed", "folded", "scored"]

_URGENCY = {"instructions": 2, "edit_target": 1, "diff": 1}
_SEAM = "\n\n\0.\n\n"  # a line that opens with a zero byte ends a log, and is no row
_OPENS_JSON = re.compile(rb'\s*[\[{"]')
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u....|.)")


@dataclass(frozen=True)
class Part:
    span: Span  # bytes of the message
    fate: Fate
    kind: Kind
    reason: str
    marker: str = ""  # of a fold: what it stands for, in one line that has no bracket
    urgency: int = 0  # if not all that is needed fits, the highest stays

    def at(self, span: Span) -> "Part":
        return Part(span, self.fate, self.kind, self.reason, self.marker, self.urgency)


def parts(text: bytes, request: str, need: str, origin: Origin = Origin()) -> list[Part]:  # noqa: B008
    """They cover the text, in order. `need` is the judge's: passages, work or everything."""
    may_be_json = _OPENS_JSON.match(text) and text[-64:].rstrip().endswith((b"]", b"}", b'"'))
    layout = Layout.best(origin.role, text) if origin.role == "system" or may_be_json else None
    if layout is None or layout.kind == "plain":
        return _of_plain(text, request, need, origin)

    # One pass over all the bodies costs far less than one over each.
    seam = json.dumps(_SEAM)[1:-1].encode() if layout.escaped else _SEAM.encode()
    joined = seam.join(text[slice(*body)] for body in layout.bodies)
    pending = deque((_of_string if layout.escaped else _of_plain)(joined, request, need, replace(origin, role="tool")))
    found, position, start = [], 0, 0  # `start` is the body's in `joined`
    for body in layout.bodies:
        found.append(Part(Span(position, body.begin), "needed", "instructions", "wrapper", urgency=2))
        end, shift = start + body.size, body.begin - start
        while pending:
            part = pending[0]
            inside = Span(max(start, part.span.begin) + shift, min(end, part.span.end) + shift)
            found.append(part.at(inside))
            if part.span.end > end:
                break
            pending.popleft()
        position, start = body.end, end + len(seam)
    found.append(Part(Span(position, len(text)), "needed", "instructions", "wrapper", urgency=2))
    return [part for part in found if part.span.size > 0]


def _of_string(escaped: bytes, request: str, need: str, origin: Origin) -> list[Part]:
    """For what stands between the quotes of a JSON string."""
    plain = json.loads(b'"' + escaped + b'"').encode(errors="replace")
    found = _of_plain(plain, request, need, origin)
    if len(found) == 1:
        return [found[0].at(Span(0, len(escaped)))]
    characters = _character_starts(_ESCAPE.sub(lambda escape: b"?".ljust(len(escape[0]), b"\x80"), escaped))
    return _moved(found, characters[_character_starts(plain).searchsorted([it.span.begin for it in found])], escaped)


def _character_starts(text: bytes) -> Numbers:
    return np.flatnonzero(np.frombuffer(text + b" ", np.uint8) & 0xC0 != 0x80)


def _moved(found: list[Part], begins: Numbers, text: bytes) -> list[Part]:
    spans = map(Span, begins.tolist(), [*begins[1:].tolist(), len(text)])
    return [part.at(span) for part, span in zip(found, spans, strict=True) if span.size]


def _of_plain(text: bytes, request: str, need: str, origin: Origin) -> list[Part]:
    sheet = Sheet(text)
    found = list(_of_sheet(sheet, request, need, origin))
    return _moved(found, sheet.in_raw(np.array([part.span.begin for part in found])), text)


def _of_sheet(sheet: Sheet, request: str, need: str, origin: Origin) -> Iterator[Part]:
    """Spans are bytes of the sheet's text."""
    survey = Survey(sheet, origin)
    folds = deque(sorted(_folds(sheet, survey, Wording(request), need, origin)))
    for lines, kind, reason in survey.stretches:
        fate: Fate = "scored" if kind == "prose" and need == "passages" else "needed"
        position, end = sheet.bytes_of(lines)
        stands_out = bool(folds) and folds[0].span.begin < end
        whole = Part(Span(position, end), fate, kind, reason, "", _URGENCY.get(kind, int(stands_out)))
        while folds and folds[0].span.begin < end:
            span, marker = folds.popleft()
            yield whole.at(Span(position, span.begin))
            yield Part(span, "folded", kind, "repetition" if kind == "log" else "not_named", marker)
            position = span.end
        yield whole.at(Span(position, end))


def _folds(sheet: Sheet, survey: Survey, wording: Wording, need: str, origin: Origin) -> Iterator[Fold]:
    if need in ("passages", "work") and (log := survey.lines_of("log")).any():
        yield from repetition.folds(sheet, survey.signs, log, wording, need, origin)
    # The rows that one table needs may depend on another.
    if (
        need == "passages"
        and len(survey.tables) == 1
        and survey.lines_of("records")[slice(*survey.tables[0].lines)].all()
    ):
        yield from rows.folds(sheet.text, survey.tables[0], wording)
