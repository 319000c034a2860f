"""Has each different word of long texts encoded only once. Most words recur, and a view has those of its prompt."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.models.bpe import Bpe

Tokens = NDArray[np.int32]
_Lengths = Callable[[list[str], list[Tokens]], list[NDArray[np.int64]]]

NO_TOKENS: Tokens = np.zeros(0, np.int32)
_REMEMBERED_BYTES = 16 << 20


class KnownWords:
    """Threads may share it."""

    def __init__(self, bpe: Bpe, encode: Callable[[list[str]], list[Tokens]], lengths: _Lengths) -> None:
        """`lengths` gives the bytes that each of the texts' tokens covers."""
        self._new_table = partial(_native.WordTokens, bpe.after_letter, bpe.after_digit)
        self._encode, self._lengths, self._table = encode, lengths, self._new_table()

    def encode(self, texts: list[str]) -> list[Tokens]:
        table = self._table  # another thread may replace it meanwhile
        lookup = table.look_up([text.encode() for text in texts])
        encoded = self._encode(groups := lookup.groups)
        lengths = [each[: len(tokens)] for each, tokens in zip(self._lengths(groups, encoded), encoded, strict=True)]
        joined, covered = (np.concatenate([NO_TOKENS, *arrays]) for arrays in (encoded, lengths))
        tokens, ends = table.finish(lookup, joined, list(accumulate(map(len, encoded))), covered)
        if table.memory() > _REMEMBERED_BYTES:
            self.forget()
        return [tokens[begin:end] for begin, end in pairwise([0, *ends.tolist()])]

    def forget(self) -> None:
        self._table = self._new_table()
