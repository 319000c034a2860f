"""What fold completes segments to: the functions, types, records, sections or paragraphs of a text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pflash.compression.selection.blocks import code_block_lines, line_starts
from pflash.prompt.pins import spans_of
from pflash.prompt.prompt import Span

_RECORD = re.compile(rb"([A-Z][A-Za-z]*(?: [A-Z][A-Za-z]*)?) \[?(\d+)(?:[:.)\]-]|\s*$)|(\[)(\d+)\]")
_HEADING = re.compile(rb"(#{1,6}) ")
_FENCE = re.compile(rb"\s*(?:```|~~~)")
_LONGEST_PARAGRAPH = 6000  # bytes


@dataclass(frozen=True)
class Blocks:
    """Spans are bytes, in whole lines."""

    code: list[Span]
    text: list[Span]
    text_source: str  # records, headings, paragraphs or none
    code_lines: int
    nonblank_lines: int


def find_blocks(body: bytes, with_paragraphs: bool) -> Blocks:
    lines = body.split(b"\n")
    starts = line_starts(lines)
    nonblank = np.array([bool(line.strip()) for line in lines])
    code = code_block_lines(lines)
    is_code = np.zeros(len(lines), np.bool_)
    for begin, end in code:
        is_code[begin:end] = True
    code_lines = int((is_code & nonblank).sum())

    fence_marks = np.array([bool(_FENCE.match(line)) for line in lines])
    fenced = (np.cumsum(fence_marks) % 2 == 1) | fence_marks
    text: list[Span] = []
    source = "none"
    if 2 * code_lines < nonblank.sum():
        if text := _records(lines):
            source = "records"
        elif (is_code & ~fenced).any():
            pass
        elif text := _sections(lines, fenced.tolist()):
            source = "headings"
        elif with_paragraphs:
            text, source = list(_paragraphs(spans_of(nonblank & ~fenced) + spans_of(fenced), starts)), "paragraphs"
    in_bytes = ([Span(starts[begin], starts[end]) for begin, end in found] for found in (code, text))
    return Blocks(next(in_bytes), next(in_bytes), source, code_lines, int(nonblank.sum()))


def _records(lines: list[bytes]) -> list[Span]:
    families: dict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
    for number, line in enumerate(lines):
        if match := _RECORD.match(line):
            families[match[1] or match[3]].append((number, match[2] or match[4]))
    eligible = [[line for line, _ in family] for family in families.values() if len({n for _, n in family}) >= 3]
    widest = max(eligible, key=lambda headers: headers[-1] - headers[0], default=None)
    return [Span(*pair) for pair in pairwise([*widest, len(lines)])] if widest else []


def _sections(lines: list[bytes], fenced: list[bool]) -> list[Span]:
    headings = [(n, len(match[1])) for n, line in enumerate(lines) if not fenced[n] and (match := _HEADING.match(line))]
    sections: list[Span] = []
    opened: list[tuple[int, int]] = []
    for number, rank in [*headings, (len(lines), 0)]:
        while opened and rank <= opened[-1][1]:
            sections.append(Span(opened.pop()[0], number))
        opened.append((number, rank))
    return sections if len(headings) >= 2 else []


def _paragraphs(runs: list[Span], starts: list[int]) -> Iterator[Span]:
    for begin, end in runs:
        if starts[end] - starts[begin] > _LONGEST_PARAGRAPH:
            yield from (Span(line, line + 1) for line in range(begin, end))
        else:
            yield Span(begin, end)
