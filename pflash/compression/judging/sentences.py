"""Cuts text into sentences, in any script. A colon ends one too, and so does a line that is not wrapped."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.intp]

_WIDE_STOPS = tuple(stop.encode() for stop in "。？！：।")
_PADDING = 4
_WRAPPED_FROM, _WRAPPED_TO = 40, 200  # bytes of a line
_DEEPEST_INDENT = 12


def sentence_cuts(text: bytes) -> Positions:
    """Rising, from 0 to the text's length."""
    data = np.frombuffer(b" " * _PADDING + text + b" " * _PADDING, np.uint8)
    marks = np.flatnonzero((data == ord(".")) | (data == ord("?")) | (data == ord("!")) | (data == ord(":")))
    marks = marks[data[marks + 1] == ord(" ")]
    # "J.", "e.g.", "Dr." and "Mrs." end no sentence.
    is_initial = np.isin(data[marks - 2], list(b" .\n"))
    is_title = (_is_capital(data[marks - 2]) | (data[marks - 3] == ord("M"))) & ~_is_capital(data[marks - 1])
    cuts = [marks[(data[marks] != ord(".")) | ~(is_initial | is_title)] + 1, _line_ends(data) + 1]
    if not text.isascii():
        leads = np.flatnonzero(np.isin(data, [stop[0] for stop in _WIDE_STOPS]))
        cuts += [
            leads[(data[leads] == a) & (data[leads + 1] == b) & (data[leads + 2] == c)] + 3 for a, b, c in _WIDE_STOPS
        ]
    is_cut = np.zeros(len(text) + 1, np.bool_)  # far quicker than `unique`
    is_cut[np.concatenate(cuts) - _PADDING] = is_cut[[0, -1]] = True
    return np.flatnonzero(is_cut)


def split_sentences(text: str) -> list[str]:
    data = text.encode()
    cuts = sentence_cuts(data).tolist()
    return [part for begin, end in pairwise(cuts) if (part := " ".join(data[begin:end].decode().split()))]


def _line_ends(data: NDArray[np.uint8]) -> Positions:
    """A full line that ends in a word goes on in the next, unless that opens with a capital or a sign."""
    feeds = np.flatnonzero(data == ord("\n"))
    sizes, last, openings = np.diff(feeds, prepend=_PADDING), data[feeds - 1], feeds + 1
    for _ in range(_DEEPEST_INDENT):
        openings += (data[openings] == ord(" ")) & (openings < len(data) - 1)
    # Of other scripts the case is not known, and a request may stand in the first or the last line.
    is_inner = (feeds > feeds[:1]) & (feeds < feeds[-1:])
    goes_on = _is_small(data[openings]) | (data[openings] > 127) & is_inner
    is_open = _is_small(last) | _is_capital(last) | (last == ord(",")) | (last > 127)
    return feeds.compress(~(is_open & goes_on & (sizes >= _WRAPPED_FROM) & (sizes <= _WRAPPED_TO)))


def _is_small(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (data >= ord("a")) & (data <= ord("z"))


def _is_capital(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (data >= ord("A")) & (data <= ord("Z"))
