"""Finds the functions and types of source code."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

from pflash.prompt.prompt import Span

_DEFINITION = re.compile(rb"\s*(?:(?:async\s+)?def\s+\w+\s*[(\[]|class\s+\w+[^{]*:\s*(?:#.*)?$)")
_BRACE = re.compile(rb'"(?:[^"\\\n]|\\.)*"|' + rb"'(?:[^'\\\n]|\\.){1,2}'|//.*|([{}])")
_CONTROL = re.compile(rb"\s*}?\s*(?:if|else|for|while|switch|catch|do|try|match|loop|return)\b")
_TYPE_OR_FUNCTION = re.compile(rb"\b(?:class|struct|enum|union|interface|trait|impl)\b|\)[^;()]*$")


@lru_cache(maxsize=1)  # each attempt at a selection asks again
def code_blocks(body: bytes) -> list[Span]:
    """In bytes, as whole lines."""
    lines = body.split(b"\n")
    starts = line_starts(lines)
    return [Span(starts[begin], starts[end]) for begin, end in code_block_lines(lines)]


def code_block_lines(lines: list[bytes]) -> list[Span]:
    return [*_python_blocks(lines), *_brace_blocks(lines)]


def line_starts(lines: list[bytes]) -> list[int]:
    """The last is where the text ends."""
    *starts, end = accumulate((len(line) + 1 for line in lines), initial=0)
    return [*starts, end - 1]


def _python_blocks(lines: list[bytes]) -> Iterator[Span]:
    opened: list[tuple[int, int]] = []  # indentation, first line
    last_filled = 0
    for number, line in enumerate([*lines, b"."]):
        stripped = line.lstrip()
        if not stripped:
            continue
        indentation = len(line) - len(stripped)
        while opened and indentation <= opened[-1][0] and not stripped.startswith((b")", b"]")):
            yield Span(opened.pop()[1], last_filled + 1)
        if _DEFINITION.match(line):
            first = number
            while first and lines[first - 1].lstrip().startswith(b"@"):
                first -= 1
            opened.append((indentation, first))
        last_filled = number


def _brace_blocks(lines: list[bytes]) -> Iterator[Span]:
    opened: list[int | None] = []  # the header's line, if the brace opens a function or a type
    for number, line in enumerate(lines):
        for match in _BRACE.finditer(line):
            if match[1] == b"{":
                before = line[max(0, match.start() - 300) : match.start()]
                first, header = (
                    (number, before) if before.strip() or not number else (number - 1, lines[number - 1][-300:])
                )
                is_block = (
                    _TYPE_OR_FUNCTION.search(header) and not _CONTROL.match(header) and not _DEFINITION.match(header)
                )
                opened.append(first if is_block else None)
            elif match[1] and opened and (header_line := opened.pop()) is not None:
                yield Span(header_line, number + 1)
