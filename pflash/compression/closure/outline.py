"""The headings, numbered divisions and lists of a text, each with its whole extent."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from pflash.compression.closure.code import Code
from pflash.compression.closure.document import Document
from pflash.compression.closure.marks import TITLE_RANK, Division, has_mark, marked, may_be_marked
from pflash.compression.closure.numbering import Label, Reference
from pflash.prompt.prompt import Span

_ADJOINING = ("footnote", "bullet", "table", "figure", "note")  # these do not reach to a distant sibling
_LISTED = ("letter", *_ADJOINING)
_LARGEST = ("appendix", "part", "chapter")  # no bare number holds one of these
_NOTES = re.compile(
    r"(?i)\W*(?:\w*not[eai]\w?|r[eé]f[eé]ren\w+|sources|anmerkungen|quellen|примечания|\w?[注註]\w?)\W*"
)
_MOST_NAMESAKES = 4
_RECURRING = 3  # times
_DEEPEST = 24
_LONGEST_ITEM = 400  # lines


class Outline:
    def __init__(self, document: Document, code: Code) -> None:
        self._document = document
        self.divisions: list[Division] = []
        self._open: list[Division] = []
        self._awaiting: dict[tuple[str, Label], Division] = {}  # by the style and label of the sibling to come
        self._read(code)
        self.firsts = [division.first for division in self.divisions]
        self._nest()
        self._labelled: dict[Label, list[Division]] = defaultdict(list)
        self.titled: dict[str, list[Division]] = defaultdict(list)  # by `title_key`
        for division in self.divisions:
            self._labelled[division.label].append(division)
            if division.title:
                self.titled[title_key(division.title)].append(division)
        self.is_labelled = any(self._labelled)

    def at(self, line: int) -> Division | None:
        """The innermost."""
        index = bisect_right(self.firsts, line) - 1
        return next((d for d in self.divisions[index].ancestry() if line < d.end), None) if index >= 0 else None

    def span(self, division: Division) -> Span:
        return self._document.lines(division.first, division.end)

    def named_by(self, reference: Reference, line: int | None = None) -> list[Division]:
        """Seen from a line, a label that several lists have means the list around that line."""
        kind, label = reference
        for length in range(len(label), 0, -1):
            found = self._labelled.get(label[:length], [])
            if line is not None:
                index = bisect_right(found, line, key=lambda division: division.first)
                found = found[max(0, index - 4 * _MOST_NAMESAKES) : index + 4 * _MOST_NAMESAKES]
            groups = self._by_text(found) if line is None else [found]
            if found := [division for group in groups for division in _of_kind(group, kind)]:
                break
        if line is not None and len(found) > 1:
            found = [division for division in found if self._shares_numbering(division, line)] or found
            found.sort(key=lambda division: abs(division.first - line))
            found = found[:1] if found[0].end > found[0].first + 1 else found[:2]  # one line may be a table of contents
        for part in label[length:]:
            inner = [child for division in found for child in division.children if child.label == (part,)]
            found = inner or ([] if kind == "bare" else found)  # a part may be numbered within a line
        return found

    def last(self, kind: str) -> list[Division]:
        """Of each text."""
        groups = self._by_text(division for division in self.divisions if len(division.label) == 1)
        return [division for group in groups for division in _of_kind(group, kind)[-1:]]

    def _by_text(self, divisions: Iterable[Division]) -> list[list[Division]]:
        document = self._document
        return [list(each) for _, each in groupby(divisions, lambda it: document.text_at(document.starts[it.first]))]

    def _shares_numbering(self, division: Division, line: int) -> bool:
        run = [each for each in division.ancestry() if each.label][-1].run
        return run[0].first <= line < run[-1].end

    def _read(self, code: Code) -> None:
        document = self._document
        part_ends = {document.line_at(start - 1) for start in document.part_starts[1:]}
        is_code, last_marked = code.is_code, -2
        lines = np.flatnonzero(may_be_marked(document) & (np.frombuffer(is_code, np.uint8) == 0)).tolist()
        times = Counter(map(document.line, lines))
        for line in sorted(lines + list(part_ends)):
            if line in part_ends:
                self._close(0, line)
                self._awaiting.clear()
                continue
            previous = document.line(line - 1) if line and not is_code[line - 1] else ""
            if division := marked(document, line, previous, last_marked == line - 1, self._awaiting):
                division.recurs = division.is_titled and times[document.line(line)] >= _RECURRING
                if division.rank and division.style != "title":
                    self._close_headings(division)
                self._add(division)
                last_marked = line

    def _close_headings(self, heading: Division) -> None:
        """A heading ends all but the headings above it, and the named divisions that stand above those."""
        depth = len(self._open)
        while depth and not 0 < self._open[depth - 1].rank < heading.rank and not self._holds(depth - 1, heading):
            depth -= 1
        self._close(depth, heading.first)

    def _holds(self, depth: int, division: Division) -> bool:
        """As 3 does 3.1."""
        label = self._open[depth].label
        return 0 < len(label) < len(division.label) and division.label[: len(label)] == label

    def _add(self, division: Division) -> None:
        line, indents = division.first, self._document.indents
        if division.style == "bullet":
            division.style += f" {indents[line]}"
        elif 0 < division.rank < TITLE_RANK:
            division.style += f" under {division.rank}"
        for outer in self._open:
            if outer.style == division.style and not division.rank and indents[line] >= indents[outer.first] + 2:
                division.style += " indented"
        style = division.style
        sibling = self._awaiting.pop((style, division.label), None)
        if (
            sibling
            and style.startswith(_ADJOINING)
            and (line > sibling.end + 2 or max(indents[sibling.end : line], default=-1) >= 0)
        ):
            sibling = None
        is_listed = style.startswith(_LISTED) and not division.rank
        if not is_listed:
            self._close(self._depth_for(division), line)
            is_tight = sibling and indents[line - 1] >= 0 and self._item_end(sibling) == line
            is_listed = bool(is_tight) and not division.rank and not division.kind
        if is_listed:
            division.end = self._item_end(division)
        else:
            self._open.append(division)
        if sibling and (sibling.end > line or (not sibling.rank and self._reaches(sibling, division))):
            sibling.end = line
        division.run = sibling.run if sibling else []
        division.run.append(division)
        self._awaiting[style, _following(division.label)] = division
        self.divisions.append(division)

    def _reaches(self, sibling: Division, division: Division) -> bool:
        """What lies between two siblings belongs to the first, unless a higher division begins there."""
        outer = [each for each in self._open if each is not division and each.style != "title"]
        return not outer or outer[-1].first < sibling.first

    def _depth_for(self, division: Division) -> int:
        """How many of the open divisions hold this one."""
        depth = len(self._open)
        if division.style == "title":
            while depth and not self._has_subtitle(self._open[depth - 1], division):
                depth -= 1
        elif not division.rank:
            while depth and division.kind in _LARGEST and self._open[depth - 1].style.startswith("decimal"):
                depth -= 1
            depth = next((index for index, other in enumerate(self._open) if _is_beside(division, other)), depth)
        return min(depth, _DEEPEST)

    def _has_subtitle(self, division: Division, title: Division) -> bool:
        """A plain title ends the one before it and a numbered paragraph. A centred one ends a numbered section too,
        and one that recurs ends only its like."""
        if title.recurs:
            return division.is_titled and not division.recurs
        is_centred = self._document.indents[title.first] > self._document.indents[division.first] + 8
        return division.style != "title" and division.is_titled and (bool(division.rank) or not is_centred)

    def _close(self, depth: int, line: int) -> None:
        while len(self._open) > depth:
            self._open.pop().end = line

    def _item_end(self, item: Division) -> int:
        """After its paragraph and those indented under it, or before the next item. A caption has a table."""
        document, indents = self._document, self._document.indents
        end, own, paragraphs = item.first + 1, indents[item.first], 2 if item.kind in ("table", "figure") else 1
        for line in range(item.first + 1, min(item.first + _LONGEST_ITEM, len(indents))):
            if indents[line] < 0:
                if line - end >= 2:
                    break
                continue
            paragraphs -= line > end and indents[line] <= own
            if paragraphs <= 0 or (indents[line] <= own and has_mark(document.line(line))):
                break
            end = line + 1
        return end

    def _nest(self) -> None:
        around: list[Division] = []
        for division in self.divisions:
            while around and (around[-1].end <= division.first or len(around) > _DEEPEST):
                around.pop()
            if around:
                division.parent, division.end = around[-1], min(division.end, around[-1].end)
                around[-1].children.append(division)
            around.append(division)


def title_key(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))


def _is_beside(division: Division, other: Division) -> bool:
    """As 6 is beside a 5 that is set as a heading. A list of two or three under heading 1 is not."""
    is_next = other.style.startswith("decimal") and _following(other.label) == division.label
    return other.style == division.style or (
        is_next and division.style == "decimal 1" and other.label[0] not in (1, 2, 3)
    )


def _following(label: Label) -> Label:
    if not label:
        return label
    *outer, last = label
    romans = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi"]
    if isinstance(last, str) and len(last) > 1:
        return (romans[romans.index(last) + 1],) if last in romans[:-1] else label
    return (*outer, last + 1 if isinstance(last, int) else chr(ord(last) + 1))


def _of_kind(divisions: list[Division], kind: str) -> list[Division]:
    """Those that best answer to that word."""
    if own := [d for d in divisions if d.kind == kind or (d.style == "footnote" and kind in ("note", "footnote"))]:
        return own
    if kind in ("footnote", "note"):
        return [d for d in divisions if d.parent and _NOTES.fullmatch(d.parent.title)]
    if kind in ("table", "figure", "page"):
        return []
    numbered = [d for d in divisions if not d.kind and d.style != "footnote"]
    if kind not in ("step", "item", "paragraph"):
        similar = [d for d in divisions if d.kind in ("section", "article", "chapter", "item")]
        numbered = [d for d in numbered if not d.style.startswith("letter")]
        return [d for d in numbered if d.is_titled] or numbered + similar if kind != "part" else numbered
    return numbered
