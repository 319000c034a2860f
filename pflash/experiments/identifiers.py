"""A query made of the identifiers and error lines of the last few turns. They stay keys, and are not pinned."""

import math
import re

from pflash.compression.scoring.inquiry import Asked, Inquiry, rows_of
from pflash.prompt.prompt import Span

_TURNS = 3
_SHORTEST, _SHORTEST_LINE = 4, 8  # characters
_IDENTIFIERS = [
    re.compile(pattern)
    for pattern in (
        rb"(?<![\w-])[\w-]+\.[A-Za-z]{1,6}\b",  # file name
        rb"(?<![\w./-])[\w.-]*(?:/[\w.-]+)+",  # path
        rb"\b[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+",  # dotted name, which covers its parts
        rb"\b[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+\b",  # snake_case
        rb"\b[a-z][a-z0-9]*[A-Z][A-Za-z0-9]*\b",  # camelCase
        rb"\b(?:[A-Z][a-z0-9]+){2,}\b",  # PascalCase
        rb"\b_{1,2}[A-Za-z]\w*",
        rb"\b[A-Za-z_]\w*(?=\()",
    )
]
_TROUBLE = re.compile(rb"Error|Exception|Traceback")
_LINE = re.compile(rb"[^\n]+")


def find_identifiers(text: bytes) -> list[Span]:
    names = (Span(*match.span()) for pattern in _IDENTIFIERS for match in pattern.finditer(text))
    lines = (Span(*line.span()) for line in _LINE.finditer(text) if _TROUBLE.search(line[0]))
    return [span for span in names if span.size >= _SHORTEST] + [span for span in lines if span.size >= _SHORTEST_LINE]


def ask_by_identifiers(inquiry: Inquiry) -> Asked:
    prompt, messages = inquiry.task.prompt, inquiry.messages[-_TURNS:]
    text = bytearray(prompt.rendering.text)
    for begin, end in prompt.rendering.reserved:
        text[begin:end] = b" " * (end - begin)
    marked = []
    for begin, end in (prompt.byte_span(message.rows) for message in messages):
        marked += [prompt.token_span(Span(begin + a, begin + b)) for a, b in find_identifiers(bytes(text[begin:end]))]
    rows = rows_of(marked)
    details = {
        "mode": "heur",
        "fallback": "" if len(rows) else "no_identifiers",
        "turns": len(messages),
        "ident_tokens": len(rows),
        "query_tokens": len(rows),
        "query_tiles": math.ceil(len(rows) / 64),
        "query_spans": inquiry.spans(rows),
    }
    return Asked(
        rows, mass=inquiry.mass_of(rows, stay_keys=True) if len(rows) else None, details={"ident_query": details}
    )
