"""Closure: kept text pulls in what it depends on, until nothing is missing.

Sure links are followed to any depth, whatever that costs, as long as they do not fan out widely. The others are
followed strongest first, and are paid from allowances, so they cannot make the text explode.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

from pflash.compression.closure.chains import Chains
from pflash.compression.closure.code import Piece
from pflash.compression.closure.document import Needed
from pflash.compression.closure.links import SURE, Link, Purse, Rank
from pflash.compression.closure.marks import Division
from pflash.compression.closure.reading import Reading, reading_of
from pflash.compression.closure.reports import report_at
from pflash.compression.closure.request_words import HAS_WORDS, RequestWords
from pflash.compression.closure.uses import Uses
from pflash.compression.views.layout import Layout
from pflash.prompt.prompt import Span

# A share of the text, and the most characters.
_ALLOWANCES = {
    Purse.DISTANT: (1.0, 12_000),
    Purse.NAMES: (0.02, 2000),
    Purse.STRUCTURE: (0.03, 1500),
    Purse.WORDS: (0.07, 2000),
}
_OPENING = 200  # characters. Evidence that has no more beside a heading was chosen for the heading's sake
_LONGEST_EXAMPLE = 400  # characters of the example or list that a second answer announces
_DISTANT = -3.0  # the lead below which what text depends on has to be paid for
_HALVING, _DEAREST = 1.0, 2.0  # the strength that halves a character's price, and the highest price
_LIMITS = {Rank.GUESSED: 0.0, Rank.ASIDE: 1.5, Rank.NEEDED: SURE, Rank.EVIDENCE: SURE}  # of what such text leads to


def closure(
    layouts: Sequence[Layout], seeds: Sequence[Sequence[Span]], request: str = "", hits: Sequence[Sequence[Span]] = ()
) -> list[Needed]:
    """The seeds, one list for each layout, with all that they depend on. `hits` may be further answers."""
    reading = reading_of(layouts)
    chains = Chains(reading.sentences, reading.concordance, reading.steps, request)
    words = RequestWords(reading.sentences, reading.concordance, request)
    document, walk = reading.document, _Walk(reading, chains, words)
    located = (each for text, spans in enumerate(seeds) for span in spans for each in document.located(text, span))
    # A test's report is complete in itself, and shares its wording with every other.
    ranks = {
        span: Rank.SHOWN if report_at(document, document.line_at(span.begin)) == span else Rank.EVIDENCE
        for span in located
    }
    walk.follow(Link(span, "evidence", rank=rank) for span, rank in ranks.items())
    if evidence := [span for span, rank in ranks.items() if rank == Rank.EVIDENCE]:
        walk.follow(
            chain(chains.starts(), words.links(), reading.revisions.amendments(), reading.mails.threads(evidence))
        )
        walk.follow(chain.from_iterable(map(reading.revisions.rest_of_talk, evidence)))
    walk.guess({purse: min(share * len(document.text), most) for purse, (share, most) in _ALLOWANCES.items()})
    answers = [each for text, spans in enumerate(hits) for span in spans for each in document.located(text, span)]
    answers += [span for span, reason in walk.found if reason == HAS_WORDS]
    walk.follow(link for span in answers for link in _surroundings(reading, span))
    labels = {document.page_label(span.begin) for span, _ in walk.found}
    return document.needed([*walk.found, *((label, "page label") for label in labels if label)])


def _surroundings(reading: Reading, span: Span) -> Iterator[Link]:
    """Without its headings, a second answer seems to be about the release, recipe or option that was shown last."""
    announced = reading.prose.announced(reading.sentences.at(span.end - 1))
    yield from (link._replace(rank=Rank.SHOWN) for link in announced if link.span.size <= _LONGEST_EXAMPLE)
    if innermost := reading.outline.at(reading.document.line_at(span.end - 1)):
        yield from (reading.prose.heading(division) for division in innermost.ancestry() if division.is_titled)
    yield from reading.entries.links(span, is_evidence=False)


class _Walk:
    def __init__(self, reading: Reading, chains: Chains, words: RequestWords) -> None:
        self._reading, self._chains, self._words = reading, chains, words
        self._uses = Uses(reading.document, reading.code)
        self.found: list[tuple[Span, str]] = []
        self._kept = bytearray(len(reading.document.text))
        self._ranks: dict[Span | Piece | Division | int, Rank] = {}  # at which each was followed
        self._guesses: dict[Purse, list[tuple[float, int, Link]]] = {purse: [] for purse in Purse}
        self._order = count()

    def follow(self, links: Iterable[Link]) -> int:
        """Returns how many characters that adds."""
        queue, added = list(links), 0
        for link in queue:  # it grows, so nearer needs come first and the evidence before all
            if link.strength < SURE:
                heapq.heappush(self._guesses[link.purse], (-link.strength, next(self._order), link))
            elif self._rises(link.span, link.rank):
                if missing := self._kept.count(0, *link.span):
                    self._kept[link.span.begin : link.span.end] = b"\1" * link.span.size
                    self.found.append((link.span, link.reason))
                    added += missing
                if link.rank > Rank.SHOWN:
                    queue += self._links(link)
        return added

    def guess(self, allowances: dict[Purse, float]) -> None:
        while purses := [purse for purse, left in allowances.items() if left > 0 and self._guesses[purse]]:
            link, left = heapq.heappop(self._guesses[purses[0]])[-1], allowances[purses[0]]
            is_distant = link.purse == Purse.DISTANT
            price = 1 if is_distant else min(_DEAREST, 0.5 ** (link.strength / _HALVING))
            if price * link.span.size <= 4 * left and price * self._kept.count(0, *link.span) <= left:
                taken = link._replace(strength=SURE, rank=link.rank if is_distant else min(link.rank, Rank.GUESSED))
                allowances[link.purse] -= price * self.follow([taken])

    def _links(self, link: Link) -> Iterator[Link]:
        reading, document, span, rank = self._reading, self._reading.document, link.span, link.rank
        pieces = [piece for piece in reading.code.overlapping(span) if self._rises(piece, min(rank, Rank.NEEDED))]
        has_prose = reading.code.is_code.find(0, document.line_at(span.begin), document.line_at(span.end - 1) + 1) >= 0
        sentences = reading.sentences.overlapping(span) if has_prose else range(0)
        lead = link.lead - math.log2(max(1, len(pieces), len(sentences))) * (rank < Rank.EVIDENCE)
        for piece in pieces:
            yield from self._forked(_from(self._uses.links(piece), rank, _LIMITS[rank]), lead)
        for sentence in (each for each in sentences if self._is_prose(reading.sentences.span(each))):
            own = max(lead, self._chains.leads.get(sentence, lead))
            if self._rises(sentence, rank):
                yield from self._forked(self._sentence_links(sentence, link, own), own)
            for found in self._chains.links(sentence, own):
                yield found if self._is_prose(found.span) else found._replace(rank=Rank.SHOWN)

    def _forked(self, links: Iterable[Link], lead: float) -> Iterator[Link]:
        """The sure links to new text share the lead of the text that has them."""
        links = [link for link in links if self._ranks.get(link.span, -1) < link.rank]
        forks = {link.span for link in links if link.strength == SURE and link.rank > Rank.SHOWN}
        shared = lead - math.log2(max(1, sum(not self._kept[span.end - 1] for span in forks)))
        for span, reason, strength, rank, purse, _ in links:
            if strength < SURE:
                yield Link(span, reason, strength, rank, purse, min(lead, 0) - 1)
            elif lead < _DISTANT and rank > Rank.SHOWN:
                yield Link(span, reason, shared, rank, Purse.DISTANT, shared)
            else:
                yield Link(span, reason, strength, rank, purse, shared)

    def _sentence_links(self, sentence: int, kept: Link, lead: float) -> Iterator[Link]:
        reading, span, rank = self._reading, self._reading.sentences.span(sentence), kept.rank
        is_evidence, is_meant = rank == Rank.EVIDENCE, sentence in self._words or kept.span.size - span.size <= _OPENING
        inseparable = chain(
            reading.prose.completions(sentence, is_evidence, is_meant),
            reading.definitions.links(sentence),
            reading.entries.links(span, is_evidence),
            reading.mails.headers(span),
        )
        yield from _from(inseparable, rank, SURE if rank > Rank.GUESSED else _LIMITS[rank])
        if rank > Rank.GUESSED or lead >= 0:
            yield from _from(reading.prose.named(sentence), rank, _LIMITS[rank])
            if is_evidence or 0 in self._kept[max(0, span.begin - 1) : span.end + 1]:
                yield from _from(reading.prose.neighbours(sentence, is_evidence), rank, _LIMITS[rank])
        innermost = reading.outline.at(reading.document.line_at(span.begin))
        for division in innermost.ancestry() if innermost else ():
            if self._rises(division, rank):
                yield from _from(reading.prose.around(division, rank), rank, _LIMITS[rank])

    def _is_prose(self, span: Span) -> bool:
        return not self._reading.code.is_code[self._reading.document.line_at(span.begin)]

    def _rises(self, what: Span | Piece | Division | int, rank: Rank) -> bool:
        rises = self._ranks.get(what, -1) < rank
        if rises:
            self._ranks[what] = rank
        return rises


def _from(links: Iterable[Link], rank: Rank, limit: float) -> Iterator[Link]:
    """Nothing ranks above the text that leads to it."""
    for link in links:
        strength = link.strength if link.rank == Rank.SHOWN else min(link.strength, limit)
        yield Link(link.span, link.reason, strength, min(link.rank, rank))
