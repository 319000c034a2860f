"""Cuts prose into sentences, in any script. A title, an item's line and a line of code count as one too."""

import re
from bisect import bisect_left, bisect_right

import numpy as np

from pflash.compression.closure.document import Document, among
from pflash.compression.closure.numbering import FOOTNOTE
from pflash.compression.closure.outline import Outline
from pflash.prompt.prompt import Span

SPEAKER = re.compile(
    r"(?:\[?[\d:]{4,8}\]? *)?(?:\*\*|<)?[^\W\d_a-z][\w .'()-]{0,30}(?:\*\*)?[:：>](?:\*\*)?(?: |(?<=：))"
)
_END = re.compile(
    r"[.!?。！？؟।։።](?:(?<![.!?])[”」』）]*\s*"
    r"|(?![a-zA-Z\d])(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!\bMrs\.)(?<!\bArt\.)(?<!\bSec\.)(?<!\b[Nn][or]\.)"
    r"(?<!\.\w\.)(?<!\bAbs\.)[\"'”’»)\]*]{0,3}"
    rf"(?:{FOOTNOTE}){{0,4}}"
    r"\s+(?:(?![\sa-zа-я])|(?<=\w{4}\. )"
    r"|(?=[a-z]+[_\dA-Z])))"
)
_SHORTEST_WRAPPED, _LONGEST_WRAPPED = 40, 130  # characters of a line
_LONGEST = 800
_LABEL = 10  # characters, within which a full stop at a line's start ends a number


class Sentences:
    def __init__(self, document: Document, outline: Outline) -> None:
        self._document = document
        characters, starts = document.characters, np.array(document.starts)
        firsts, lasts = document.firsts, document.lasts
        opening, closing = document.openings(), characters[lasts - 1]
        lengths = lasts - starts[:-1]
        is_lower = ((opening >= ord("a")) & (opening <= ord("z"))) | ((opening >= 0x430) & (opening < 0x460))
        shortest = np.where(closing >= 0x2E80, _SHORTEST_WRAPPED // 2, _SHORTEST_WRAPPED)
        is_wrapped = (lengths >= shortest) & (lengths <= _LONGEST_WRAPPED) & ~among(closing, ".!?:;|{}。！？：")
        goes_on = is_wrapped[:-1] | (is_lower[1:] & (firsts < lasts)[:-1] & ~among(closing[:-1], ".;{}"))
        is_start = np.append(True, ~goes_on) & (firsts < lasts)
        for line in np.flatnonzero(~is_start & (firsts < lasts) & ~is_lower).tolist():
            is_start[line] = SPEAKER.match(document.text, firsts[line]) is not None or opening[line] == ord("|")
        is_start[outline.firsts] = True
        after_titles = np.array([each.first + 1 for each in outline.divisions if each.is_titled], np.int64)
        is_start[after_titles] |= (firsts < lasts)[after_titles] & ~is_lower[after_titles]

        ends = np.array([match.span() for match in _END.finditer(document.text)], np.int64).reshape(-1, 2)
        lines, next_lines = (
            np.minimum(starts.searchsorted(ends[:, side], "right"), len(firsts)) - 1 for side in (0, 1)
        )
        is_label = (ends[:, 0] - firsts[lines] < _LABEL) & is_start[lines] & (characters[ends[:, 0] - 1] <= ord("Z"))
        within = np.where(ends[:, 1] <= firsts[next_lines], starts[next_lines], ends[:, 1])[~is_label]
        cuts = np.sort(np.concatenate([starts[:-1][is_start], within, document.part_starts]))
        long = np.flatnonzero(np.diff(cuts) > _LONGEST).tolist()
        cuts = np.unique(np.concatenate([cuts, *(self._at_spaces(*cuts[at : at + 2]) for at in long)]))
        self.cuts = cuts
        self._cuts: list[int] = cuts.tolist()

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def span(self, sentence: int) -> Span:
        return Span(self._cuts[sentence], self._cuts[sentence + 1])

    def text(self, sentence: int) -> str:
        return self._document.text[self._cuts[sentence] : self._cuts[sentence + 1]]

    def is_of(self, sentence: int, request: str) -> bool:
        """A request often stands in the same message as its material."""
        text = " ".join(self.text(sentence).split())
        return text in (request := " ".join(request.split())) or text.endswith(request)

    def at(self, position: int) -> int:
        return bisect_right(self._cuts, position) - 1

    def overlapping(self, span: Span) -> range:
        return range(self.at(span.begin), bisect_left(self._cuts, span.end))

    def _at_spaces(self, begin: int, end: int) -> list[int]:
        places = range(begin + _LONGEST // 2, end - 1, _LONGEST // 2)
        return [
            begin,
            *(self._document.text.find(" ", place, min(end - 1, place + 40)) + 1 or place for place in places),
        ]
