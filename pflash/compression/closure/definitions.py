"""The terms and abbreviations that a text defines, and where a sentence uses them."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from string import ascii_lowercase

import numpy as np

from pflash.compression.closure import cues
from pflash.compression.closure.concordance import Concordance
from pflash.compression.closure.document import Document, among
from pflash.compression.closure.links import SURE, Link, Rank
from pflash.compression.closure.outline import Outline
from pflash.compression.closure.sentences import Sentences
from pflash.compression.closure.terms import CAPITALISED, CAPITALS
from pflash.prompt.prompt import Span

_TERM = r"[^\W_][\w\s/&'’-]{0,48}"
_MARKED = re.compile(
    rf"[\"“„«「『‘*(（\n](?:(?<=[\"“„«「『‘])(?<![\w].)[ \xa0]?(?P<quoted>{_TERM})[\"”“»」』’]"
    rf"|(?<=\*)\*(?P<bold>{_TERM}):?\*\*"
    r"|(?<=[(（])(?P<short>[^\W\d_a-z][\w&-]{0,8}[^\W_a-z]s?)[)）]"
    r"|(?<=\n)[ \t*•\d.()-]{0,12}(?P<opening>[^\W\d_a-z][\w-]{0,24}(?: [\w-]{1,24}){0,3}?)(?: (?:means|shall mean"
    r"|stands for) |: | [–—] ))"
)
_DEFINING_WORDS = [re.compile(words) for words in (" mean", " stands for ")]
_UNSPACED_MARKED = re.compile(r"所称(\w{2,12}?)，?(?:是指|系指)")
_LONGEST_TERM = 8  # words
_SMALL_WORD = 5  # letters
_MOST_MARKS = 12  # of one term
_GUESSED = -0.5


class Definitions:
    def __init__(self, document: Document, outline: Outline, sentences: Sentences, concordance: Concordance) -> None:
        self._document, self._outline, self._sentences, self._concordance = document, outline, sentences, concordance
        self._marked: dict[tuple[int, ...], list[tuple[Span, str]]] = defaultdict(list)
        self._links: dict[tuple[int, ...], list[tuple[int, Link]]] = {}
        found = list(_marks(document))
        found += [(Span(*match.span(1)), "quoted") for match in _UNSPACED_MARKED.finditer(document.text)]
        words, terms = concordance.words, concordance.postings.terms
        firsts = words.begins.searchsorted([span.begin for span, _ in found]).tolist()
        ends = words.ends.searchsorted([span.end for span, _ in found], "right").tolist()
        for mark, first, end in zip(found, firsts, ends, strict=True):
            if 0 < end - first <= _LONGEST_TERM:
                self._marked[tuple(terms[first:end].tolist())].append(mark)
        self._lengths: dict[int, dict[int, None]] = defaultdict(dict)  # of the terms by their first word, longest first
        for term in sorted(self._marked, key=len, reverse=True):
            self._lengths[term[0]][len(term)] = None

    def links(self, sentence: int) -> Iterator[Link]:
        concordance, words, done = self._concordance, self._concordance.words_of(sentence), 0
        terms = concordance.postings.terms[words].tolist()
        for index in [index for index, first in enumerate(terms) if first in self._lengths]:
            for length in self._lengths[terms[index]] if index >= done else ():
                if (term := tuple(terms[index : index + length])) in self._marked:
                    found = self._defining(term, self._sentences.span(sentence).begin)
                    if found and concordance.words.shapes[words.start + index] >= found[0]:
                        yield found[1]
                        done = index + length
                        break

    def _defining(self, term: tuple[int, ...], use: int) -> tuple[int, Link] | None:
        """The last before the use, or else the first. With the shape that a use must have: "Work" is not "work"."""
        if term not in self._links:
            marks = self._marked[term]
            judged = [link for span, how in marks[:_MOST_MARKS] if (link := self._judged(span, how, len(marks)))]
            self._links[term] = [each for each in judged if each[1].strength == SURE] or judged[:1]
        links = self._links[term]
        return links[max(0, bisect_right(links, use, key=lambda each: each[1].span.begin) - 1)] if links else None

    def _judged(self, term: Span, how: str, times_marked: int) -> tuple[int, Link] | None:
        document, sentences = self._document, self._sentences
        sentence, name = sentences.at(term.begin), document.text[term.begin : term.end]
        span = sentences.span(sentence)
        before, after = (
            document.text[max(span.begin, term.begin - 40) : term.begin],
            document.text[term.end : term.end + 40],
        )
        has_cue = cues.DEFINES.search(f"{before} {after}") is not None
        if how in ("opening", "bold") and not has_cue and times_marked > 1:
            return None  # a speaker, or a field of many records
        if not has_cue and name.islower() and len(name) <= _SMALL_WORD:
            return None  # a word that is spoken of, such as "if"
        is_bracketed = how == "quoted" and after[1:2] in ")）" and re.search("[(（]", before) is not None
        opens = sum(map(str.isalpha, before)) <= 3
        is_sure = (
            has_cue
            or is_bracketed
            or how == "short"
            or (opens and how == "quoted" and name[0].isupper() and not cues.SAID.match(after))
        )
        line = document.line_at(term.begin)
        division = self._outline.at(line)
        if opens and is_sure and division and division.first == line and not division.children[8:]:
            span = self._outline.span(division)
        shape = CAPITALS if name.isupper() and len(name) > 1 else CAPITALISED if name[0].isupper() else 0
        rank = Rank.SHOWN if how == "short" else Rank.ASIDE
        return shape, Link(span, f"defines {' '.join(name.split())}", SURE if is_sure else _GUESSED, rank)


def _marks(document: Document) -> Iterator[tuple[Span, str]]:
    """The matches of `_MARKED`, which is tried only where one can begin."""
    text, end = document.text, 0
    worded = [match.start() for pattern in _DEFINING_WORDS for match in pattern.finditer(text)]
    may_define = document.lines_at([*worded, *document.places_of([": ", "– ", "— "]).tolist()])
    lines = np.flatnonzero((may_define & ~among(document.openings(), ascii_lowercase))[1:]) + 1
    brackets = document.places_of("(（")
    brackets = brackets[~among(document.characters[brackets + 1], ascii_lowercase + ")")]
    places = [document.places_of([*'"“„«「『‘', "**"]), brackets, np.take(document.starts, lines) - 1]
    for place in np.sort(np.concatenate(places)).tolist():
        if place >= end and (match := _MARKED.match(text, place)) and match.lastgroup:
            yield Span(*match.span(match.lastgroup)), match.lastgroup
            end = match.end()
