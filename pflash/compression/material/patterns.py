"""Groups the lines of a log by their pattern, and finds those that stand out.

A line's pattern is its words, with a slot for each number, path or identifier, and for a word that takes many values.
"""

import re
from collections import defaultdict
from itertools import chain, count, product

import numpy as np
from numpy.typing import NDArray

from pflash.compression.material.sheet import Numbers
from pflash.prompt.pins import Mask

COMMON = 8  # lines; a pattern or a value with fewer is rare in any log

_SEPARATORS = b"\t,\"'=[](){};:|"
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_TOKEN = re.compile(rb"[^\s%b]+" % re.escape(_SEPARATORS))
_TIME = re.compile(rb"\d\d:\d\d:\d\d(?!:\d)(?:[.,]\d+)?")
_UNSPACED = re.compile(rb"(?:[\xe3-\xed][\x80-\xbf]{2})+")
_VARIABLE = re.compile(rb"[\d_/\\@]|\w\.\w|[a-z][A-Z]|\xe2[\x94-\x96]|^[-#>.*]{2,}$")
_QUANTITY = re.compile(rb"([-+]?\d{1,15}(?:\.\d{1,15})?(?:e[-+]?\d\d?)?)(?:[a-zA-Z%/]{0,5}|\xc2\xb5s)\.?$")
_MEASURE = re.compile(rb"\d+(?:\.\d+[a-zA-Z%]{0,3}|[a-zA-Z%]{1,3})$")
_MOST_TOKENS = 200
_WEIGHTS: Numbers = np.random.default_rng(0).integers(1, 1 << 62, size=(_MOST_TOKENS,))  # of a hash that wraps around
_FEW_VALUES = 4  # a place with no more than these holds a status
_DRIFT = 8  # mean steps across most of the values; noise takes two or three
_RESTARTS = 0.1  # the most of a counter's steps that fall
_DEVIATIONS = 8  # times the median distance from the median


class Patterns:
    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines
        rows = list(map(bytes.split, _spaced(b"\n".join(lines)).translate(_TO_SPACES).split(b"\n")))
        numbers: dict[bytes, int] = defaultdict(count(1).__next__)
        tokens = np.fromiter(map(numbers.__getitem__, chain.from_iterable(rows)), np.int64)
        self._words = [b"0", *numbers]
        is_word = np.array([not _VARIABLE.search(word) for word in self._words])
        widths = np.fromiter(map(len, rows), np.int64, len(lines))

        self.of_line = np.full(len(lines), -1)  # -1 for a line that is like too few others
        self.odd = np.zeros(len(lines), np.bool_)  # by one of its values
        self.singular = np.zeros(len(lines), np.bool_)  # odd in a way that hardly another line is
        self.landmarks = np.zeros(len(lines), np.bool_)  # a pattern's first and last line, and those of its extremes
        self.drifting = np.zeros(len(lines), np.bool_)  # with a measure whose course is news, such as a loss
        self._members: list[tuple[Numbers, Numbers]] = []  # per pattern: its lines, and their tokens
        self._tokens, self._line_of_token = tokens, np.repeat(np.arange(len(lines)), widths)
        self._is_word = is_word
        starts = np.cumsum(widths) - widths
        for members in _groups(widths):
            if 0 < (width := widths[members[0]]) <= _MOST_TOKENS:
                values = tokens[starts[members, None] + np.arange(width)]
                self._group(members, values, values * is_word[values])
        grouped = self.of_line >= 0
        self.of_line[np.flatnonzero(grouped)[rare(self.of_line[grouped], 0.1)]] = -1

    def describe(self, pattern: int, among: Mask) -> str:
        """With a star for each token in which those of its lines differ."""
        lines, values = self._members[pattern]
        line, values = lines[among[lines]][0], values[among[lines]]
        flags = iter((values != values[0]).any(axis=0).tolist())
        text = _TOKEN.sub(lambda token: b"*" if next(flags, True) else token[0], _spaced(self._lines[line]))
        return re.sub(r"\*(?:[ :,]+\*)+", "*", text.decode(errors="replace"))

    def sharing_an_id(self, lines: Mask) -> Mask:
        """The lines with a value of those lines that only a few have, such as the id of a request."""
        counts = np.bincount(self._tokens, minlength=len(self._words))
        values = np.unique(self._tokens[lines[self._line_of_token]])
        scarce = values[~self._is_word[values] & (counts[values] <= 2 * COMMON)].tolist()
        ids = [it for it in scarce if len(self._words[it]) > 3 and not _MEASURE.match(self._words[it])]
        found: Mask = np.bincount(self._line_of_token[np.isin(self._tokens, ids)], minlength=len(lines)) > 0
        return found & bool((found & ~lines).sum() <= max(4 * COMMON, len(lines) // 10))  # so many are no ids

    def _group(self, lines: Numbers, values: Numbers, words: Numbers) -> None:
        """Of lines with the same number of tokens. `words` has 0 in each slot."""
        weights = _WEIGHTS[: words.shape[1]]
        hashes = words @ weights
        places = np.flatnonzero((words != words[0]).any(axis=0)).tolist()
        for seeks_names, place in product((True, False), places):
            column = words[:, place]
            others = hashes - column * weights[place]
            family = np.unique(others, return_inverse=True)[1]  # lines that differ in this place at most
            firsts, alike = np.unique(hashes, return_index=True, return_counts=True)[1:]
            kinds, sizes, commonest = np.bincount(family[firsts]), np.bincount(family), np.zeros_like(family)
            np.maximum.at(commonest, family[firsts], alike)
            is_status = (kinds > 1) & (kinds <= _FEW_VALUES) & (3 * commonest[: len(sizes)] >= 2 * sizes)
            is_slot = (kinds >= COMMON if seeks_names else is_status)[family]
            hashes[is_slot], column[is_slot] = others[is_slot], 0
        for members in _groups(hashes):
            own, varies = lines[members], (values[members] != values[members[0]]).any(axis=0)
            self.of_line[own] = len(self._members)
            self.landmarks[own[[0, -1]]] = True
            for place in np.flatnonzero(varies).tolist():
                self._examine(own, values[members, place])
            self._members.append((own, values[members]))

    def _examine(self, lines: Numbers, slot: Numbers) -> None:
        distinct, inverse = np.unique(slot, return_inverse=True)
        words = [self._words[value] for value in distinct.tolist()]
        quantities = [float(match[1]) if match else np.nan for match in map(_QUANTITY.match, words)]
        amounts = np.array(quantities)[inverse]
        is_amount = ~np.isnan(amounts)
        if len(words) <= 4 * COMMON or not is_amount.all():
            self._note(lines, rare(inverse, 0.2 if len(words) <= 3 * _FEW_VALUES else 0.03), inverse)
        if len(words) > _FEW_VALUES:
            shapes = np.array([hash(word.translate(None, b"0123456789.")) for word in words])
            shapes = np.unique(shapes, return_inverse=True)[1][inverse]
            self._note(lines, rare(shapes, 0.05), shapes)
            if is_amount.sum() >= COMMON:
                lines, amounts = lines[is_amount], amounts[is_amount]
                self._note(lines, outlying(amounts) | _out_of_step(amounts), np.zeros_like(lines))
                self.landmarks[lines[[amounts.argmin(), amounts.argmax()]]] = True
                self.drifting[lines] |= _drifts(amounts)

    def _note(self, lines: Numbers, odd: Mask, classes: Numbers) -> None:
        self.odd[lines] |= odd
        self.singular[lines] |= odd & (np.bincount(classes, odd)[classes] <= max(2 * COMMON, len(lines) // 100))


def rare(classes: Numbers, most: float) -> Mask:
    """Members of the smallest classes, up to that share of all. Among a few classes, all but the prevailing one."""
    counts = np.bincount(classes, minlength=1)
    if most > 0.1 and np.count_nonzero(counts) <= _FEW_VALUES and 3 * counts.max() >= 2 * len(classes):
        return np.asarray(counts[classes] < counts.max())
    up_to = np.cumsum(np.bincount(counts[classes], minlength=1))  # the members of classes of at most each size
    return np.asarray((up_to[counts[classes]] <= most * len(classes)) & (3 * counts[classes] <= counts.max()))


def outlying(amounts: NDArray[np.float64]) -> Mask:
    middle = np.median(amounts)
    distances = np.abs(amounts - middle)
    return np.asarray(
        (distances > _DEVIATIONS * np.median(distances)) | (amounts <= 0) & (100 * (amounts <= 0).mean() < 3)
    )


def _out_of_step(amounts: NDArray[np.float64]) -> Mask:
    """Where a counter skips or starts again."""
    steps = np.diff(amounts)
    breaks = steps != np.median(steps)
    return np.append(False, breaks & (20 * breaks.sum() < len(steps)))


def _drifts(amounts: NDArray[np.float64]) -> bool:
    """Neighbours are far closer than the values of noise are. What never falls is a clock or a counter."""
    steps, (low, high) = np.diff(amounts), np.quantile(amounts, (0.1, 0.9))
    return bool((steps < 0).mean() > _RESTARTS and _DRIFT * np.abs(steps).mean() < high - low)


def _spaced(text: bytes) -> bytes:
    """With every time of day as one and the same token, and with Chinese, Japanese and Korean words set off."""
    text = _TIME.sub(b"hh.mm.ss", text)
    return text if text.isascii() else _UNSPACED.sub(rb" \g<0> ", text)


def _groups(keys: Numbers) -> list[Numbers]:
    """The places of each key that is common."""
    order = np.argsort(keys, kind="stable")
    cuts = np.concatenate([[0], np.flatnonzero(np.diff(keys[order])) + 1, [len(keys)]])
    return [order[cuts[at] : cuts[at + 1]] for at in np.flatnonzero(np.diff(cuts) >= COMMON).tolist()]
