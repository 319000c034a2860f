"""What a sentence needs from the structure around it: headings, lists, sections that it names, and its neighbours."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pflash.compression.closure import cues
from pflash.compression.closure.document import Document
from pflash.compression.closure.links import SURE, Link, Rank
from pflash.compression.closure.marks import Division
from pflash.compression.closure.numbering import Label, footnotes, numerals, references
from pflash.compression.closure.outline import Outline, title_key
from pflash.compression.closure.sentences import SPEAKER, Sentences
from pflash.compression.views.layout import Positions
from pflash.prompt.prompt import Span

_MAY_POINT = re.compile(r"[#\"“„«「『《[*†‡※<¹²³⁰⁴-⁹]|ee |under|iehe|oir|éase|м\.")  # at a footnote or a title
_TITLE = re.compile(  # as a link's anchor, in quotation marks or brackets, or after a word that points
    r"#([\w-]{3,70})\)|[\"“„«「『《[]([^\"“”»」』》[\]]{2,70})[\"”“»」』》\]](?!\()"
    r"|(?:[Ss]ee|under|[Ss]iehe|[Vv]oir|[Vv]éase|[Сс]м\.)\s(?:(?:also|the|section)\s){0,3}(?=([^\Wa-z][\w\s-]{2,70}))"
)
_ANNOUNCES = re.compile(r"[:：]\W{0,4}$|\b(?:as follows|following|folgende\w*|siguientes|suivante?s)\b|如下|以下|次の")
_ATTRIBUTION = re.compile(r"(?s).?[\"”»」]\n\n? *(?:[—–―]|-- )")  # from the end of a quotation
_SHARE_OF_TEXT = 0.5  # a heading over more than this is the text's title
_LONGEST_SECTION = 16_000  # characters. A longer one, such as a chapter, is not needed whole for being mentioned
_SHORT_SECTION, _LONGEST_WHOLE = 1500, 2500
_LONGEST_BLOCK = 60  # lines
_NEAREST_CITING = 12  # sentences on either side
_MOST_NAMESAKES = 2  # of a title: itself, and its line in a table of contents
_LONGEST_TURN = 12  # sentences
# The strengths of guesses.
_NEIGHBOUR, _SIBLING, _BARE_NUMBER, _REFERS_BACK = 0.0, 1.0, 1.5, 2.0


class Prose:
    def __init__(
        self, document: Document, outline: Outline, sentences: Sentences, citing: Positions, amends: list[bool]
    ) -> None:
        self._document, self._outline, self._sentences, self._amends = document, outline, sentences, amends
        self._named_divisions: dict[int, dict[Division, bool]] = {}
        self._may_cite = set(citing.tolist() if outline.is_labelled else ())
        self._citing: dict[Label, list[int]] = defaultdict(list)
        for sentence in sorted(self._may_cite):
            for label in dict.fromkeys(numerals(sentences.text(sentence))):
                self._citing[label].append(sentence)
        is_row = document.openings() == ord("|")
        self._table_starts = np.append(0, np.flatnonzero(is_row[1:] & ~is_row[:-1]) + 1)

    def completions(self, sentence: int, is_evidence: bool, is_meant: bool) -> Iterator[Link]:
        """What it is not whole without. A heading that is not meant only happens to stand above the evidence."""
        span, text = self._sentences.span(sentence), self._sentences.text(sentence)
        line = self._document.line_at(span.begin)
        yield Link(span, "rest of the sentence", rank=Rank.SHOWN)
        yield from self.announced(sentence)
        if text.lstrip().startswith("|"):
            yield from self._table_head(line)
        if sentence + 1 < len(self._sentences) and _ATTRIBUTION.match(self._document.text, max(0, span.end - 3)):
            yield Link(self._sentences.span(sentence + 1), "speaker", rank=Rank.SHOWN)
        division = self._outline.at(line)
        if division and span.begin == self._document.starts[division.first]:
            part = self._document.part_around(span.begin)
            longest = _LONGEST_SECTION if is_meant or not division.is_titled or _asks(text) else _SHORT_SECTION
            if is_evidence and self._outline.span(division).size <= min(_SHARE_OF_TEXT * part.size, longest):
                yield Link(self._outline.span(division), "under a kept head")
            elif division.is_titled and sentence + 1 < len(self._sentences):
                yield Link(self._sentences.span(sentence + 1), "under a kept head", _NEIGHBOUR)

    def heading(self, division: Division) -> Link:
        sentence = self._sentences.at(self._document.starts[division.first])
        return Link(self._sentences.span(sentence), "heading", rank=Rank.SHOWN)

    def around(self, division: Division, rank: Rank) -> Iterator[Link]:
        """What any sentence of a division needs."""
        sentences, starts = self._sentences, self._document.starts
        yield self.heading(division)
        run = division.run
        lead_in = sentences.at(starts[run[0].first]) - 1
        is_item = division.style.startswith(("letter", "bullet"))
        if lead_in >= 0 and not division.rank and (is_item or _ANNOUNCES.search(sentences.text(lead_in).rstrip())):
            yield Link(sentences.span(lead_in), "lead-in", rank=Rank.SHOWN)
            if rank == Rank.EVIDENCE:
                yield Link(self._document.lines(run[0].first, run[-1].end), "rest of the list", _SIBLING)
        yield from (link for link in self._wholes(division, rank) if link.span.size <= _LONGEST_WHOLE)
        if division.label and division.style != "footnote":
            for sentence, is_bare in self._referrers(division, only_amending=rank < Rank.EVIDENCE):
                strength = SURE if self._amends[sentence] else _SIBLING if is_bare else _REFERS_BACK
                yield Link(sentences.span(sentence), "names a kept section", strength, Rank.ASIDE)

    def _wholes(self, division: Division, rank: Rank) -> Iterator[Link]:
        """A step is of little use without the others, and so is "What is covered" without "What is not"."""
        if division.recurs and division.parent and rank == Rank.EVIDENCE:
            yield Link(self._outline.span(division.parent), "rest of the section", rank=Rank.SHOWN)
        elif division.kind == "step" or (division.style.startswith("decimal 1") and not division.is_titled):
            steps = self._document.lines(division.run[0].first, division.run[-1].end)
            yield Link(steps, "rest of the list", SURE if rank == Rank.EVIDENCE else _SIBLING, Rank.SHOWN)

    def named(self, sentence: int) -> Iterator[Link]:
        """A sentence that names most of the text, as "sections 1 to 9" does, needs none of it in particular."""
        named = [(self._outline.span(division), is_bare) for division, is_bare in self._named_in(sentence).items()]
        is_sweeping = len(named) > 2 and sum(span.size for span, _ in named) > _SHARE_OF_TEXT * len(self._document.text)
        for span, is_bare in named:
            is_vague = is_sweeping or span.size > _LONGEST_SECTION
            yield Link(span, "named by kept text", _NEIGHBOUR if is_vague else _BARE_NUMBER if is_bare else SURE)

    def _named_in(self, sentence: int) -> dict[Division, bool]:
        """With whether it was by a bare number."""
        if sentence not in self._named_divisions:
            line, text = self._document.line_at(self._sentences.span(sentence).begin), self._sentences.text(sentence)
            found: dict[Division, bool] = {}
            may_point = _MAY_POINT.search(text) is not None
            cited = [*(references(text) if sentence in self._may_cite else ()), *(footnotes(text) if may_point else ())]
            for reference in dict.fromkeys(cited):
                for division in self._outline.named_by(reference, line):
                    if not division.first <= line < division.end:
                        found.setdefault(division, reference.kind == "bare")
            for division in self._titled_in(text, line) if may_point else ():
                found.setdefault(division, False)
            self._named_divisions[sentence] = found
        return self._named_divisions[sentence]

    def _titled_in(self, text: str, line: int) -> Iterator[Division]:
        for anchor, quoted, pointed in _TITLE.findall(text) if self._outline.titled else ():
            words = pointed.split()
            titles = [anchor or quoted, *("".join(words[:end]) for end in range(len(words), 0, -1))]
            found = next(filter(None, (self._outline.titled.get(title_key(title)) for title in titles if title)), [])
            if 0 < len(found) <= _MOST_NAMESAKES and not any(each.first <= line < each.end for each in found):
                yield from found

    def _referrers(self, division: Division, only_amending: bool) -> Iterator[tuple[int, bool]]:
        """Of the sentences that have its number, the nearest that do name it."""
        citing = self._citing.get(division.label[:2], [])
        index = bisect_left(citing, self._sentences.at(self._document.starts[division.first]))
        for sentence in citing[max(0, index - _NEAREST_CITING) : index + _NEAREST_CITING]:
            if only_amending and not self._amends[sentence]:
                continue
            named = self._named_in(sentence)
            for each in (division, *division.children[:_NEAREST_CITING]):
                if each in named and (each is division or each.style.startswith("letter")):
                    yield sentence, named[each]

    def announced(self, sentence: int) -> Iterator[Link]:
        """The list after a colon, or else the block."""
        if not _ANNOUNCES.search(self._sentences.text(sentence).rstrip()):
            return
        document, indents, lead_in = self._document, self._document.indents, self._sentences.span(sentence)
        line = document.line_at(min(lead_in.end, len(document.text) - 1))
        if lead_in.end != document.starts[line] or lead_in.end in (document.part_around(lead_in.begin).end,):
            return
        division = self._outline.at(line)
        if division and division.first == line and division.style != "title":
            if division is division.run[0]:
                yield Link(document.lines(line, division.run[-1].end), "announced by kept text")
            return
        own, end = indents[document.line_at(lead_in.begin)], line
        is_fenced = document.line(line).startswith("```")
        for end in range(line + 1, min(line + _LONGEST_BLOCK, len(indents))):
            if (
                document.line(end - 1) == "```" and end > line + 1
                if is_fenced
                else indents[end] < 0 and indents[min(end + 1, len(indents) - 1)] <= own
            ):
                break
        yield Link(document.lines(line, end), "announced by kept text")

    def _table_head(self, row: int) -> Iterator[Link]:
        first = int(self._table_starts[self._table_starts.searchsorted(row, "right") - 1])
        yield Link(self._document.lines(first, min(first + 2, row + 1)), "heading", rank=Rank.SHOWN)

    def neighbours(self, sentence: int, is_evidence: bool) -> Iterator[Link]:
        sentences, text = self._sentences, self._sentences.text(sentence)
        speaker = SPEAKER.match(text)
        said = text[speaker.end() :] if speaker else text
        if sentence and self._adjoins(sentence - 1):
            if cues.CONTINUES.match(said) or cues.QUALIFIES.match(said) or _asks(sentences.text(sentence - 1)):
                yield Link(
                    sentences.span(sentence - 1), "continued by kept text", SURE if is_evidence else _REFERS_BACK
                )
            elif is_evidence:
                yield Link(sentences.span(sentence - 1), "before kept text", _NEIGHBOUR)
        if sentence + 1 < len(sentences) and self._adjoins(sentence):
            following = sentences.text(sentence + 1)
            if is_evidence and _asks(text):
                yield Link(self._turn(sentence + 1), "answers kept text")
            elif cues.QUALIFIES.match(following):
                yield Link(sentences.span(sentence + 1), "qualifies kept text", SURE if is_evidence else _SIBLING)
            elif is_evidence or cues.CONTINUES.match(following):
                yield Link(
                    sentences.span(sentence + 1),
                    "after kept text",
                    _NEIGHBOUR + is_evidence * bool(cues.CONTINUES.match(following)),
                )
        line_start = self._document.starts[self._document.line_at(sentences.span(sentence).begin)]
        if not speaker and SPEAKER.match(self._document.text, line_start):
            yield Link(sentences.span(sentences.at(line_start)), "speaker", rank=Rank.SHOWN)

    def _adjoins(self, sentence: int) -> bool:
        """Whether the next sentence is of the same paragraph, or the next turn of a talk."""
        text, span = self._sentences.text(sentence), self._sentences.span(sentence)
        if span.end == self._document.part_around(span.begin).end:
            return False
        return not text.endswith("\n\n") or _asks(text) or SPEAKER.match(self._document.text, span.end) is not None

    def _turn(self, sentence: int) -> Span:
        sentences, last = self._sentences, sentence
        while last < min(sentence + _LONGEST_TURN, len(sentences) - 1) and "\n" not in sentences.text(last)[-2:]:
            last += 1
        return Span(sentences.span(sentence).begin, sentences.span(last).end)


def _asks(text: str) -> bool:
    return text.rstrip(" \n\"”'*」").endswith(("?", "？", "؟"))
