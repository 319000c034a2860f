"""Where each word of a text occurs. Only arrays are made here, so that 500 KB take a few milliseconds."""

import re
import unicodedata
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.closure.document import Characters
from pflash.compression.scoring.words import UNSPACED
from pflash.compression.views.layout import Positions

Keys = NDArray[np.uint64]

# The shapes of words. Each is more surely a name than the one before. csrc/score/terms.cpp has these, and the classes.
PLAIN, UNSPACED_PAIR, NUMBER, CAPITALISED, CAPITALS, CODE = range(6)

_LOWER, _UPPER, _DIGIT, _UNDERSCORE, _UNSPACED, _ENDING, _INFLECTED = (1 << bit for bit in range(7))
_ENDINGS = "saeiouąęаеёиійоуыьэюяєїмхαεηιοςσυωάέήίόύώ"
_PLANE = 0x10000


class Words:
    """In scripts without spaces, any two neighbours stand in for a word. Equal keys are one term, whatever the case."""

    def __init__(self, characters: Characters) -> None:
        self.begins, self.ends, self.shapes, self.keys = _native.find_words(characters, *_tables())


class Postings:
    """Numbers the distinct keys, and lists the places of each in order."""

    def __init__(self, keys: Keys) -> None:
        self._shift = shift = np.uint64(len(keys).bit_length())
        # With its place in a key's low bits, a plain sort does what argsort would take five times as long for.
        packed = np.sort(keys >> shift << shift | np.arange(len(keys), dtype=np.uint64))
        self._places = (packed - (packed >> shift << shift)).astype(np.int64)
        packed >>= shift
        is_first = np.append(True, packed[1:] != packed[:-1])[: len(keys)]
        self._keys = packed[is_first]
        self._starts = np.append(np.flatnonzero(is_first), len(keys))
        self.counts = np.diff(self._starts)  # per term
        self.terms = np.empty(len(keys), np.int64)  # per place
        self.terms[self._places] = np.cumsum(is_first) - 1

    def places(self, term: int) -> Positions:
        return self._places[self._starts[term] : self._starts[term + 1]]

    def find(self, keys: Keys) -> Positions:
        """Their terms, or -1."""
        if not len(self._keys):
            return np.full(len(keys), -1)
        keys = keys >> self._shift
        terms = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        return np.where(self._keys[terms] == keys, terms, -1)


@cache
def _tables() -> tuple[bytes, NDArray[np.uint16]]:
    """Per character of the basic plane, its class and its lower case. All others read as its last, a non-character."""
    plane = "".join(map(chr, range(_PLANE)))
    by_category = {"Lu": _UPPER, "Lt": _UPPER, "Nd": _DIGIT} | dict.fromkeys(("Ll", "Lm", "Lo", "Mn", "Mc"), _LOWER)
    classes = np.array([by_category.get(unicodedata.category(each), 0) for each in plane], np.uint8)
    for run in re.finditer(f"[{UNSPACED}]+", plane):
        classes[run.start() : run.end()] = np.where(classes[run.start() : run.end()] > 0, _UNSPACED, 0)
    classes[ord("_")] = _UNDERSCORE
    classes[[ord(letter) for letter in _ENDINGS + _ENDINGS.upper()]] |= _ENDING
    classes[0x370:0x530] |= _INFLECTED  # Greek and Cyrillic
    folded = np.arange(_PLANE, dtype=np.uint16)
    capitals = np.flatnonzero(classes & _UPPER)
    folded[capitals] = [ord(plane[capital].lower()[0]) for capital in capitals]
    return classes.tobytes(), folded
