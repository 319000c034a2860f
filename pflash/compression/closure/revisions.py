"""Text that may overturn the evidence although it shares no word with it: amendments, and the rest of a talk."""

import re
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from pflash.compression.closure import cues
from pflash.compression.closure.concordance import Concordance
from pflash.compression.closure.document import Document, among
from pflash.compression.closure.links import Link, Purse, Rank
from pflash.compression.closure.outline import Outline
from pflash.compression.closure.sentences import SPEAKER, Sentences
from pflash.prompt.prompt import Span

_LABEL_END = re.compile(r"[^:：\n]{0,40}[:：]")  # as in "UPDATE (3 May):"
_BRACKETED = re.compile(r"[(\[（][^)\]）]*[)\]）]")
_THROUGHOUT = 1.5  # the strength of the guess that a note such as "Amounts are in millions" is needed
_LONGEST_OPENING = 80  # characters
_LABEL_WORDS, _TITLE_WORDS = 2, 9
_LONGEST_PARAGRAPH, _SAID_BEFORE, _SAID_AFTER = 1500, 3000, 12_000  # characters
_FEWEST_TURNS, _NEARBY = 4, 6000  # of one speaker, within so many characters
_TIME = re.compile(r"^[\[(]?\d[\d/.,:T -]{3,24}(?:\s?[APap][Mm])?[\])]?(?: -)? *")  # with a date, in a chat's export
_OPENS_TURN = re.compile(  # a line of its own: a subtitle's times, or a post's author and time
    r"[\d:.,]{5,12} --> |[^.]{1,40}? (?:(?:commented|replied|wrote|posted|answered) (?:on |at )?\S{0,9} ?\d"
    r"|\W{0,3}(?:\w{1,9} at |[\d/.-]{6,10},? )?\d\d?:\d\d(?: ?[AP]M)?\W?$|\W{0,3}\d+ ?[a-z]{1,7}\.? ago$)"
)
_NO_SPEAKER = re.compile(  # the fields of records, and the levels of logs
    r"(?i)\W*(?:[qa]|question|answer|title|content|text|source|url|doc\w*|passage|context|summary|name|description|id"
    r"|date|author|subject|from|to|note|example|step|type|default|returns?|info|debug|warn\w*|error)\b"
)


class Revisions:
    def __init__(
        self, document: Document, outline: Outline, sentences: Sentences, concordance: Concordance, amends: list[bool]
    ) -> None:
        self._document, self._outline, self._sentences = document, outline, sentences
        may_open = among(document.characters[document.lasts - 1], "0123456789Mo]")
        lines = np.flatnonzero(may_open & (document.lasts - document.firsts <= _LONGEST_OPENING)).tolist()
        self._turns = [document.starts[line] for line in lines if _OPENS_TURN.match(document.line(line))]
        self._amending: list[int] = np.flatnonzero(amends).tolist()
        titles, labels = concordance.having(cues.AMENDMENT), concordance.having(cues.UPDATE)
        found = (self._amendment(it, bool(titles[it])) for it in np.flatnonzero(titles | labels).tolist())
        self._conventions = [*map(sentences.span, np.flatnonzero(concordance.having(cues.CONVENTION)).tolist())]
        self._amendments = list(filter(None, found))

    def amendments(self) -> Iterator[Link]:
        """They may change anything, so any evidence needs them. The latest come first."""
        for span in self._amendments:
            yield Link(span, "amendment", span.begin / len(self._document.text), Rank.SHOWN, Purse.DISTANT)
        yield from (Link(span, "holds throughout", _THROUGHOUT, Rank.SHOWN) for span in self._conventions)

    def rest_of_talk(self, evidence: Span) -> Iterator[Link]:
        """A turn leans on those before it, and stands until the next. Far on, a correction must sound like one."""
        if not self._is_spoken(evidence.end - 1) and not self._is_spoken(evidence.begin):
            return
        sentences, (begin, end) = self._sentences, self._document.part_around(evidence.begin)
        first = sentences.at(max(begin, evidence.begin - _SAID_BEFORE))
        last = sentences.at(min(end, evidence.end + _SAID_AFTER) - 1)
        yield Link(Span(sentences.span(first).begin, sentences.span(last).end), "same talk", rank=Rank.SHOWN)
        for sentence in self._amending[bisect_right(self._amending, last) :]:
            if (span := sentences.span(sentence)).end <= end:
                yield Link(span, "same talk", -span.begin / end, Rank.SHOWN, Purse.DISTANT)

    def _amendment(self, sentence: int, may_be_title: bool) -> Span | None:
        document, span, text = self._document, self._sentences.span(sentence), self._sentences.text(sentence)
        division = self._outline.at(line := document.line_at(span.begin))
        is_title = division is not None and division.first == line and division.is_titled
        if division and is_title and may_be_title and len(text.split()) <= _TITLE_WORDS:
            return self._outline.span(division)
        label = _LABEL_END.match(text)
        words = re.findall(r"[^\W\d]+", _BRACKETED.sub("", label[0])) if label else []
        if 0 < len(words) <= _LABEL_WORDS and any(map(cues.REVISES.fullmatch, words)):
            end = document.text.find("\n\n", span.end - 2, span.end + _LONGEST_PARAGRAPH)
            return Span(span.begin, max(span.end, end))
        return None

    def _is_spoken(self, position: int) -> bool:
        document = self._document
        line, part = document.line_at(position), document.part_around(position)
        nearby = max(part.begin, position - _NEARBY), min(part.end, position + _NEARBY)
        speaker = SPEAKER.match(_TIME.sub("", document.line(line) or document.line(line - 1)))
        if speaker and not _NO_SPEAKER.match(speaker[0]) and document.text.count(speaker[0], *nearby) >= _FEWEST_TURNS:
            return True
        return bisect_right(self._turns, nearby[1]) - bisect_right(self._turns, nearby[0]) >= _FEWEST_TURNS
