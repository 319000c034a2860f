"""Entries of reference text, such as a man page's options: a line with a term, and what is indented under it."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pflash.compression.closure.code import Code
from pflash.compression.closure.document import Document
from pflash.compression.closure.links import SURE, Link, Rank
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Span

_TERM = r"--?[A-Za-z][\w-]*|[A-Z][A-Z\d_]{2,}"  # an option, or a constant such as an error's code
_NAMED = re.compile(rf"(?<![\w-])(?:{_TERM})(?![\w-])", re.ASCII)
_HEADING = re.compile(rf"(?:(?:{_TERM})(?:[= ][^\s,-]+(?=,))?(?![\w-])(?:,? |$))+", re.ASCII)
_LONGEST = 2000  # characters; a longer entry is a section
_LONGEST_HEAD = 200  # characters
_FARTHEST = 200  # lines from its head
_MOST_NAMESAKES = 8
_MENTIONED = 0.5  # the strength of the guess that an entry needs another which it names


class Entries:
    def __init__(self, document: Document, code: Code) -> None:
        self._document = document
        indents = np.array([-1, *document.indents, -1])
        above, own, below = indents[:-2], indents[1:-1], indents[2:]
        # A line that goes on from one like it is no head, although an indented paragraph may follow it.
        is_open = (own >= 0) & (above != own) & (np.frombuffer(code.is_code, np.uint8) == 0)
        self._is_open, self._is_head = is_open, is_open & (below > own)
        self._heads: dict[int, int | None] = {}  # by line
        self._by_term = _by_term(document, is_open)

    def links(self, span: Span, is_evidence: bool) -> Iterator[Link]:
        """Any sentence needs the terms above it. Evidence needs the rest of its entry, where exceptions stand."""
        document = self._document
        line = document.line_at(span.begin)
        head = line if self._is_head[line] else self._head_above(line)
        if is_evidence and head is not None and self._is_head[head] and (entry := self._entry(head)).size <= _LONGEST:
            yield Link(entry, "rest of the entry", SURE, Rank.SHOWN)
            for term in dict.fromkeys(_NAMED.findall(document.text, *span)):
                yield from (Link(it, f"defines {term}", _MENTIONED, Rank.SHOWN) for it in self._of(term)[:1])
        while head is not None:
            yield Link(document.lines(head, head + 1), "heading", rank=Rank.SHOWN)
            head = self._head_above(head)

    def named_by(self, request: str) -> Iterator[tuple[Span, str]]:
        for term in dict.fromkeys(_NAMED.findall(request)):
            yield from ((entry, f"defines {term}") for entry in self._of(term))

    def _of(self, term: str) -> list[Span]:
        lines = self._by_term.get(term, [])
        return [it for it in map(self._entry, lines) if it.size <= _LONGEST] if len(lines) <= _MOST_NAMESAKES else []

    def _head_above(self, line: int) -> int | None:
        """The nearest line that is less indented. A blank line may set it off, as it does a release in a changelog."""
        if line not in self._heads:
            document, indents = self._document, self._document.indents
            first = max(line - _FARTHEST, document.line_at(document.part_around(document.starts[line]).begin))
            lines = range(line - 1, first - 1, -1) if indents[line] > 0 else ()
            outer = next((it for it in lines if 0 <= indents[it] < indents[line]), None)
            self._heads[line] = outer if outer is not None and self._is_open[outer] else None
        return self._heads[line]

    def _entry(self, head: int) -> Span:
        document, indents, end = self._document, self._document.indents, head + 1
        last = min(head + _FARTHEST, document.line_at(document.part_around(document.starts[head]).end - 1))
        for line in range(head + 1, last):
            if indents[line] > indents[head]:
                end = line + 1
            elif indents[line] >= 0:
                break
        return document.lines(head, end)


def _by_term(document: Document, among: Mask) -> dict[str, list[int]]:
    """By term, those of the lines that open with it."""
    found, first, second = defaultdict[str, list[int]](list), document.openings(), document.openings(1)
    may_be_term = (first == ord("-")) & (second > ord(" ")) | (first - ord("A") < 26) & (second - ord("A") < 26)
    for line in np.flatnonzero(may_be_term & among).tolist():
        if terms := _HEADING.match(document.line(line)[:_LONGEST_HEAD]):
            for term in dict.fromkeys(_NAMED.findall(terms[0])):
                found[term].append(line)
    return found
