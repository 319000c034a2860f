"""The rare words that a few sentences share, each weighed by how much it looks like a name."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.closure.concordance import Concordance
from pflash.compression.closure.cues import COMMON
from pflash.compression.closure.terms import CAPITALISED, CAPITALS, CODE, NUMBER, PLAIN, UNSPACED_PAIR
from pflash.compression.views.layout import Positions

MOST_PLACES = 48  # of a word that may be a name by its capitals, or together with the next word
RARE = 3  # places

_MOST_SENTENCES = 8  # that a name may be in
_BY_SHAPE = {PLAIN: 1.0, UNSPACED_PAIR: 0.8, NUMBER: 1.5, CAPITALISED: 2.2, CAPITALS: 3.0, CODE: 4.5}
_PAIR = -0.7  # what it costs that only two words together are rare
_OPENER = CODE + 1  # in place of the shape of a word whose capital says nothing


class Name(NamedTuple):
    weight: float
    place: int  # among the words
    shape: int
    is_rare: bool


class Names:
    """A word counts in three ways: in any case, where it has a capital, and together with the next word."""

    def __init__(self, concordance: Concordance) -> None:
        words, postings = concordance.words, concordance.postings
        sentence_of, opens = concordance.sentence_of, concordance.opens
        terms, size = postings.terms, len(postings.counts)
        counts = postings.counts[terms]
        is_scarce = (counts <= MOST_PLACES) & ~np.isin(terms, concordance.terms_of(COMMON))
        singles = np.flatnonzero(is_scarce & (counts > 1))
        capitals = singles[words.shapes[singles] >= CAPITALISED]
        capitals = capitals[2 * np.bincount(terms[capitals], minlength=size)[terms[capitals]] > counts[capitals]]
        pairs = np.flatnonzero((is_scarce & (counts > 2))[:-1] & is_scarce[1:])
        keys = [terms[singles], size + terms[capitals], (2 + terms[pairs]) * size + terms[pairs + 1]]
        key, place = np.concatenate(keys), np.concatenate([singles, capitals, pairs])
        order = _stable_order(_native.number_ranges(key, np.arange(len(key)), np.arange(len(key)) + 1)[0])
        key, place = key[order], place[order]

        is_first = np.diff(key, prepend=-1) != 0
        firsts, name = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        is_new = is_first | (np.diff(sentence_of[place], prepend=-1) != 0)
        others = np.bincount(name[is_new], minlength=len(firsts)) - 1  # per name, as are those below
        shapes = np.minimum.reduceat(
            np.where(opens & (words.shapes == CAPITALISED), _OPENER, words.shapes)[place], firsts
        )
        way = np.minimum(key[firsts] // max(size, 1), 2)
        is_name = (others > 0) & (others < _MOST_SENTENCES) & ((way != 1) | (shapes != _OPENER))
        self._shapes = np.where(shapes == _OPENER, PLAIN, shapes)
        self._weights = _weights(self._shapes, (words.ends - words.begins)[place[firsts]], others, way == 2)
        self._is_rare = (others < RARE) & (way == 0) & (self._weights > 0)

        name, place = name[is_new & is_name[name]], place[is_new & is_name[name]]
        self._having: list[int] = sentence_of[place].tolist()  # name by name
        self._bounds = name.searchsorted(np.arange(len(firsts) + 1))
        order = _stable_order(place)
        self._names, self._places = name[order], place[order]

    def shared(self, words: slice, least: float) -> dict[int, list[Name]]:
        """By sentence, the names of at least that weight which it has in common with these words."""
        own = slice(*self._places.searchsorted((words.start, words.stop)).tolist())
        is_heavy = self._weights[self._names[own]] >= least
        names, places = self._names[own][is_heavy], self._places[own][is_heavy]
        columns = self._weights[names], places, self._shapes[names], self._is_rare[names]
        rows = zip(*(each.tolist() for each in (self._bounds[names], self._bounds[names + 1], *columns)), strict=True)
        found: dict[int, list[Name]] = {}
        for begin, end, *fields in rows:
            name = Name(*fields)
            for sentence in self._having[begin:end]:
                found.setdefault(sentence, []).append(name)
        return found


def _stable_order(values: Positions) -> Positions:
    """Of values below 2 to the 31. A stable argsort takes five times as long."""
    return np.sort(values << 32 | np.arange(len(values))) & 0xFFFFFFFF


def _weights(
    shapes: Positions, letters: Positions, others: Positions, is_pair: NDArray[np.bool_]
) -> NDArray[np.float64]:
    shortness = 1.2 * (letters == 1) + 0.2 * np.maximum(0, 6 - letters) * np.isin(shapes, (PLAIN, NUMBER))
    shortness += 9 * ((letters <= 2) & (shapes == PLAIN) & ~is_pair)
    by_shape = np.array([weight for _, weight in sorted(_BY_SHAPE.items())])
    weights: NDArray[np.float64] = by_shape[shapes] + _PAIR * is_pair - shortness - 1.5 * np.log2(np.maximum(1, others))
    return weights
