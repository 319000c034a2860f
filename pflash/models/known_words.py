"""Has each different word of long texts encoded only once. Most words recur, and a view has those of its prompt."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pflash import _native

Tokens = NDArray[np.int32]
_Numbers = NDArray[np.int64]
_T = TypeVar("_T", bound=np.generic)

_REMEMBERED_BYTES = 1 << 19  # every text is compared with them all
_GROUP_BYTES = 512  # the library's threads each take a group of words at a time


class _Table(NamedTuple):
    """Words that all differ, end to end, and their tokens. The cuts run from 0 to the end."""

    data: NDArray[np.uint8] = np.zeros(0, np.uint8)
    cuts: _Numbers = np.zeros(1, np.int64)
    tokens: Tokens = np.zeros(0, np.int32)
    token_cuts: _Numbers = np.zeros(1, np.int64)

    def plus(self, other: "_Table") -> "_Table":
        return _Table(
            np.append(self.data, other.data),
            np.append(self.cuts, self.cuts[-1] + other.cuts[1:]),
            np.append(self.tokens, other.tokens),
            np.append(self.token_cuts, self.token_cuts[-1] + other.token_cuts[1:]),
        )


class KnownWords:
    """A word ends between a letter of ASCII and one of the `openers`. No token may span such a place."""

    def __init__(
        self, openers: bytes, encode: Callable[[list[str]], list[Tokens]], lengths: Callable[[str, Tokens], _Numbers]
    ) -> None:
        """`lengths` gives the bytes that each of a text's tokens covers."""
        self._is_opener = np.isin(np.arange(256), list(openers))
        self._encode, self._lengths = encode, lengths
        self._table = _Table()  # only ever replaced, so threads may share it

    def encode(self, texts: list[str]) -> list[Tokens]:
        table, encoded = self._table, [text.encode() for text in texts]
        data, known = np.frombuffer(b"".join([table.data.tobytes(), *encoded]), np.uint8), len(table.cuts) - 1
        text_starts = np.cumsum([len(table.data), *map(len, encoded)])
        cuts = np.append(table.cuts[:-1], self._cuts(data, text_starts))
        numbers, firsts = _native.number_ranges(data, cuts[:-1], cuts[1:])
        table = table.plus(self._new_table(*_gathered(data, cuts, firsts[known:])))
        self._table = table if len(table.data) <= _REMEMBERED_BYTES else _Table()
        tokens, token_cuts = _gathered(table.tokens, table.token_cuts, numbers[known:])
        return [tokens[begin:end] for begin, end in pairwise(token_cuts[cuts[known:].searchsorted(text_starts)])]

    def forget(self) -> None:
        self._table = _Table()

    def _cuts(self, data: NDArray[np.uint8], text_starts: _Numbers) -> _Numbers:
        is_letter, is_cut = _is_letter(data[text_starts[0] :]), np.zeros(len(data) + 1, np.bool_)
        ends = np.flatnonzero(is_letter[:-1] & ~is_letter[1:]) + text_starts[0] + 1
        is_cut[ends] = self._is_opener[data[ends]]
        is_cut[text_starts] = True
        return np.flatnonzero(is_cut)

    def _new_table(self, data: NDArray[np.uint8], cuts: _Numbers) -> _Table:
        """Words are encoded in groups, as far as they stay apart there. One from either end of a text may not."""
        opens_group = np.diff(cuts[:-1] // _GROUP_BYTES, prepend=-1) > 0
        opens_group[1:] |= ~(_is_letter(data[cuts[1:-1] - 1]) & self._is_opener[data[cuts[1:-1]]])
        firsts = np.append(np.flatnonzero(opens_group), len(opens_group))
        texts = [str(data[begin:end].data, "utf-8") for begin, end in pairwise(cuts[firsts].tolist())]
        groups, starts = self._encode(texts), [np.zeros(0, np.int64)]  # the byte at which each token starts
        for text, tokens, (first, end) in zip(texts, groups, pairwise(firsts.tolist()), strict=True):
            lengths = self._lengths(text, tokens)[: len(tokens)] if end - first > 1 else np.zeros(len(tokens), np.int64)
            starts.append(cuts[first] + lengths.cumsum() - lengths)
        return _Table(data, cuts, np.concatenate([_Table().tokens, *groups]), np.concatenate(starts).searchsorted(cuts))


def _is_letter(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (data | 0x20) - ord("a") < 26


def _gathered(values: NDArray[_T], cuts: _Numbers, chosen: _Numbers) -> tuple[NDArray[_T], _Numbers]:
    """Those of the ranges between the cuts, end to end, with their own cuts."""
    begins = cuts[chosen]
    sizes = cuts[chosen + 1] - begins
    own = np.append(0, sizes.cumsum())
    return values.take(np.repeat(begins - own[:-1], sizes) + np.arange(own[-1])), own
