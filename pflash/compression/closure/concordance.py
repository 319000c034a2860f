"""Which sentences have which words."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from pflash.compression.closure.cues import Cue
from pflash.compression.closure.document import Document, characters_of
from pflash.compression.closure.numbering import SPELLED, may_name_kind
from pflash.compression.closure.sentences import Sentences
from pflash.compression.closure.terms import CAPITALISED, CAPITALS, NUMBER, UNSPACED_PAIR, Postings, Words
from pflash.compression.views.layout import Positions


class Concordance:
    def __init__(self, document: Document, sentences: Sentences) -> None:
        self._document, self._sentences = document, sentences
        self.words = words = Words(document.characters)
        self.postings = Postings(words.keys)
        firsts = words.begins.searchsorted(sentences.cuts)
        self._firsts: list[int] = firsts.tolist()
        self.sentence_of = np.repeat(np.arange(len(sentences)), np.diff(firsts))  # per word
        past_numbers = np.append(0, np.cumsum(words.shapes != NUMBER))
        self.opens = past_numbers[1:] - past_numbers[firsts[self.sentence_of]] <= 1  # only numbers stand before it

    def words_of(self, sentence: int) -> slice:
        return slice(self._firsts[sentence], self._firsts[sentence + 1])

    def spelling(self, place: int) -> str:
        return self._document.text[self.words.begins[place] : self.words.ends[place]]

    def terms_of(self, text: str) -> Positions:
        """-1 for a word that is not here."""
        return self.postings.find(Words(characters_of(text)).keys)

    def phrase(self, terms: list[int]) -> Positions:
        """The places of its first word. It is sought by its rarest."""
        rarest = min(range(len(terms)), key=lambda at: self.postings.counts[terms[at]])
        places = self.postings.places(terms[rarest]) - rarest
        for ahead, term in enumerate(terms if len(terms) > 1 else ()):
            places = places[self.postings.terms.take(places + ahead, mode="clip") == term]
        return places[places >= 0]

    def having(self, cue: Cue) -> NDArray[np.bool_]:
        """Per sentence. A word counts with any ending that makes it no shorter."""
        phrases, firsts = _words_of(cue.phrases)
        terms, lengths = self.postings.find(phrases.keys).tolist(), (phrases.ends - phrases.begins).tolist()
        found = np.zeros(len(self._sentences), bool)
        for first, end in zip(firsts, [*firsts[1:], len(terms)], strict=True):
            if min(terms[first:end]) >= 0:
                places = self.phrase(terms[first:end])
                places = places[self.words.ends[places] - self.words.begins[places] >= lengths[first]]
                found[self.sentence_of[places]] = True
        found[self._at(self._document.places_of(cue.signs.split()))] = True
        return found

    def citing(self) -> Positions:
        """The sentences that may name a division: they have a word for one before a numeral, a sign, or a "3.2"."""
        words, characters, terms = self.words, self._document.characters, self.postings.terms
        shapes, lengths = words.shapes, words.ends - words.begins
        is_numeral = (shapes == NUMBER) | np.isin(terms, self.terms_of(" ".join(SPELLED)))
        is_numeral |= (shapes >= CAPITALS) & (lengths <= 5) | (shapes == CAPITALISED) & (lengths == 1)
        before = np.flatnonzero(is_numeral[1:] & ~is_numeral[:-1] & (shapes[:-1] != UNSPACED_PAIR))
        spellings = terms[before] * 64 + lengths[before]
        distinct, samples = np.unique(spellings, return_index=True)
        is_kind = np.array([may_name_kind(self.spelling(place)) for place in before[samples].tolist()], bool)
        joint = characters[words.ends[:-1]]
        is_bare = (shapes[:-1] == NUMBER) & ((shapes[1:] == NUMBER) & (joint == ord(".")) | (joint == ord("(")))
        is_bare &= (words.begins[1:] == words.ends[:-1] + 1) & (lengths[:-1] <= 2) & ~self.opens[:-1]
        places = [words.begins[before[np.isin(spellings, distinct[is_kind])]], words.begins[:-1][is_bare]]
        places.append(self._document.places_of("§¶第제条條章表図图附别別"))
        return np.unique(self._at(np.concatenate(places)))

    def _at(self, positions: Positions) -> Positions:
        return self._sentences.cuts.searchsorted(positions, "right") - 1


@cache
def _words_of(phrases: str) -> tuple[Words, list[int]]:
    """With each phrase's first."""
    characters = characters_of(f",{phrases}")
    words = Words(characters)
    return words, words.begins.searchsorted(np.flatnonzero(characters == ord(","))).tolist()
