"""Picks the few sentences of a text that may be its request, and says how each stands in it."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from pflash.compression.assets.asset_file import Floats
from pflash.compression.judging.sentences import Positions, sentence_cuts
from pflash.compression.judging.spotter import spotted
from pflash.prompt.prompt import Span

# edge: in a short paragraph at an end. apart: near an end, or in another short paragraph. buried: elsewhere.
Place = Literal["edge", "apart", "buried"]

SHORT = 600  # bytes of a paragraph that a user may have typed
_LONGEST_SENTENCE = 400
_AT_AN_END, _IN_AN_END_PARAGRAPH, _SPOTTED = 3, 10, 8  # sentences
_NEAR_AN_END = 120  # bytes, such as a greeting or "Answer:"
_BLANK_LINE = re.compile(rb"\n[ \t]*\n")
_LETTER = re.compile(r"[^\W\d_]|[\U0001f300-\U0001faff]")
_QUESTION_MARKS = tuple(mark.encode() for mark in "?？؟")
_SPEAKER = re.compile(r"(?:[^\s:]{1,20} ){0,3}([^\sa-z:][^\s:]{0,30}?(?:: |：))".encode())
_MARKED = re.compile(rb"\s*(?:[>#|]|//|/\*|\d+\.\d+\W)")  # as a reply's quotation, a heading, a row or a comment
_QUOTATION_MARKS = tuple(mark.encode() for mark in "\"'“«„「")
# A sentence that closes a quotation which it did not open, and then stops or opens the next.
_ENDS_SPEECH = re.compile(r'(?:(?!"|“).)*[.!?](?:"|”)(?:\s*$|\s+(?:"|“))'.encode(), re.DOTALL)
_LAID_OUT = re.compile(rb"\s|\xc2\xa0|[-*+] ")
_WRAPPED = re.compile(rb"[a-zA-Z,]\n *[a-z]")
_SETS_OFF = re.compile(rb"\s*(?:(?P<rule>[-=*_\"]{3})|[^\n]{0,80}:\n)")


class Candidate(NamedTuple):
    text: str
    place: Place
    paragraph: int  # the same for the sentences of one short paragraph
    is_spotted: bool  # its bytes look like a request's
    may_be_pasted: bool  # quoted, a heading, or a question among others like it, as in a FAQ
    is_typed: bool  # as far as its layout shows: it is not indented, wrapped, quoted, a heading or an item

    @property
    def asks(self) -> bool:
        return self.text.encode().endswith(_QUESTION_MARKS)


def find_candidates(text: bytes, spotter: Floats) -> list[Candidate]:
    """In order. `spotter` weighs the runs of bytes. Only a few passes of NumPy grow with the text."""
    return _Finder(text, spotter).candidates() if text else []


class _Finder:
    def __init__(self, text: bytes, spotter: Floats) -> None:
        self.text, self.cuts = text, sentence_cuts(text)
        self.sizes = np.diff(self.cuts)
        self.ratings = spotted(text, self.cuts, spotter)
        self.is_short = len(text) <= SHORT

    def candidates(self) -> list[Candidate]:
        filled = np.flatnonzero(self.sizes > (not self.is_short))
        ends = {*self._from_an_end(filled), *self._from_an_end(filled[::-1])}
        has_questions = not self.is_short and self._pasted_questions() >= 2
        found = []
        for index in sorted(ends.union(self._spotted(ends))):
            span = self._span(index)
            paragraph = self._paragraph(span)
            place = self._place(span, paragraph, index in ends)
            may_be_pasted = (not self.is_short and self._is_quoted(span)) or (
                has_questions and self._asks(span) and not self._is_set_off(paragraph or span)
            )
            group = paragraph.begin if paragraph else span.begin
            is_typed = self.is_short or self._is_typed(span, paragraph)
            found += [
                Candidate(part, place, group, bool(self.ratings[index] > 0), may_be_pasted, is_typed)
                for part in _parts(self.text[span.begin : span.end])
            ]
        return found

    def _from_an_end(self, order: Positions) -> list[int]:
        worded = (index for index in order[:60].tolist() if self._has_words(self._span(index)))
        nearest = list(islice(worded, _IN_AN_END_PARAGRAPH))
        if self.is_short:
            return nearest
        paragraphs = [self._paragraph(self._span(index)) for index in nearest]
        return [
            index
            for rank, (index, paragraph) in enumerate(zip(nearest, paragraphs, strict=True))
            if (rank < _AT_AN_END or (paragraph and paragraph in paragraphs[:2]))
            and not self._is_spoken(self._span(index))
        ]

    def _spotted(self, ends: set[int]) -> Iterable[int]:
        likely = np.flatnonzero((self.ratings > 0) & (self.sizes > 5) & (self.sizes <= _LONGEST_SENTENCE))
        data, stops = np.frombuffer(self.text + b"\n", np.uint8), self.cuts[likely + 1]
        closes_paragraph = (data[stops - 1] == ord("\n")) & (data[stops] == ord("\n"))
        best = likely[np.argsort(-self.ratings[likely] * (1 + closes_paragraph), kind="stable")[:150]].tolist()
        spans = {index: self._span(index) for index in best if index not in ends}
        plain = [index for index, span in spans.items() if self._is_plain(span) and self._stands_alone(span)]
        near = [index for index in plain if self._is_near_an_end(spans[index])]
        far = sorted((it for it in plain if it not in near), key=lambda index: self._paragraph(spans[index]) is None)
        return near[:_SPOTTED] + far[:_SPOTTED]

    def _place(self, span: Span, paragraph: Span | None, is_at_an_end: bool) -> Place:
        around = paragraph or span
        if is_at_an_end and min(around.begin, len(self.text) - around.end) <= _NEAR_AN_END:
            is_own_line = len(self._line(span)) <= _LONGEST_SENTENCE
            return "edge" if paragraph or is_own_line or span.begin == 0 or span.end == len(self.text) else "apart"
        return "apart" if paragraph or self._is_near_an_end(span) else "buried"

    def _is_near_an_end(self, span: Span) -> bool:
        return min(span.begin, len(self.text) - span.end) <= 2 * SHORT

    def _pasted_questions(self) -> int:
        """Lines away from the ends that begin with a question."""
        data, cuts = np.frombuffer(self.text, np.uint8), self.cuts
        last = np.maximum(cuts[1:] - 1 - (data[cuts[1:] - 1] == ord("\n")), 0)
        starts_line = data[cuts[:-1] - 1] == ord("\n")
        starts_line[1:] |= starts_line[:-1] & np.isin(self.sizes[:-1], (3, 4))  # after a number such as "12."
        asking = starts_line & np.isin(data[last], [mark[-1] for mark in _QUESTION_MARKS])
        asking &= (cuts[:-1] > 2 * _NEAR_AN_END) & (cuts[1:] < len(data) - 2 * _NEAR_AN_END)
        spans = map(self._span, np.flatnonzero(asking)[:100].tolist())
        return sum(self._asks(span) and self._is_plain(span) for span in spans)

    def _is_set_off(self, around: Span) -> bool:
        """No answer follows its last question: the text ends, or a rule or a lead-in comes. Far from the ends, what
        looks like a lead-in is the start of an answer."""
        words = self.text[around.begin : around.end]
        end = around.begin + max(words.rfind(mark) + len(mark) for mark in _QUESTION_MARKS)
        after = _SETS_OFF.match(self.text[end : end + 100])
        if len(self.text) - end <= 12 or (after and (after["rule"] or self._is_near_an_end(around))):
            return True
        return self.text.endswith(b"---\n\n", 0, around.begin) and around.end == len(self.text)

    def _span(self, index: int) -> Span:
        return Span(int(self.cuts[index]), int(self.cuts[index + 1]))

    def _paragraph(self, span: Span) -> Span | None:
        """If it is short."""
        if self.is_short:
            return Span(0, len(self.text))
        breaks = list(_BLANK_LINE.finditer(self.text, max(0, span.begin - SHORT), span.begin))
        after = _BLANK_LINE.search(self.text, span.end - 1, span.end + SHORT)
        paragraph = Span(breaks[-1].end() if breaks else 0, after.start() if after else len(self.text))
        return paragraph if paragraph.size <= SHORT else None

    def _line(self, span: Span) -> bytes:
        """Or, of a long one, more than a sentence's length."""
        before = self.text[max(0, span.begin - SHORT) : span.begin].rpartition(b"\n")[2]
        return before + self.text[span.begin : span.begin + SHORT].partition(b"\n")[0]

    def _has_words(self, span: Span) -> bool:
        return bool(_LETTER.search(self.text[span.begin : min(span.end, span.begin + SHORT)].decode(errors="ignore")))

    def _asks(self, span: Span) -> bool:
        return self.text[max(span.begin, span.end - 8) : span.end].rstrip().endswith(_QUESTION_MARKS)

    def _is_plain(self, span: Span) -> bool:
        line = self._line(span)
        return self._has_words(span) and not (line[:1].isspace() or self._is_quoted(span) or self._is_spoken(span))

    def _is_quoted(self, span: Span) -> bool:
        """A question may open with a title in quotes."""
        line, start = self._line(span).strip(), self.text[span.begin : span.begin + 20].lstrip()
        is_speech = line.startswith(_QUOTATION_MARKS) or start.startswith(_QUOTATION_MARKS)
        if _ENDS_SPEECH.match(self.text, span.begin, min(span.end, span.begin + SHORT)):
            return True
        return bool(_MARKED.match(line)) or (is_speech and not line.endswith(_QUESTION_MARKS))

    def _is_typed(self, span: Span, paragraph: Span | None) -> bool:
        line, around = self._line(span), paragraph or span
        is_wrapped = _WRAPPED.search(self.text, around.begin, min(around.end, around.begin + SHORT))
        return not (is_wrapped or self._is_quoted(span) or _LAID_OUT.match(line))

    def _stands_alone(self, span: Span) -> bool:
        """Users add a paragraph or a line to what they paste, and no sentence in the middle of a long one."""
        paragraph = self._paragraph(span)
        is_line = self.text.endswith(b"\n", 0, span.begin) and self.text.endswith(b"\n", 0, span.end)
        return self._is_near_an_end(span) or ((is_line or paragraph is not None) and self._is_typed(span, paragraph))

    def _is_spoken(self, span: Span) -> bool:
        """Its line has a label that recurs, as "Ana: " does in a transcript and "Q: " in a FAQ."""
        label = _SPEAKER.match(self._line(span))
        return bool(label and self.text.count(label[1], max(0, span.begin - 10_000), span.end + 10_000) >= 3)


def _parts(sentence: bytes) -> list[str]:
    """Of one that runs on, the start and the end."""
    half = _LONGEST_SENTENCE // 2
    parts = [sentence] if len(sentence) <= _LONGEST_SENTENCE else [sentence[:half], sentence[-half:]]
    return [text for part in parts if (text := " ".join(part.decode(errors="ignore").split()))]
