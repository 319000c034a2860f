"""Guesses that the reply goes on copying: from the prompt, from what compression left out of it, or from itself."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pflash.engine.limits import MOST_GUESSES
from pflash.models.tokenizer import Tokens

_PHRASE = 3  # tokens that must match
_LONGEST_MATCH, _CANDIDATES = 24, 12
_GAP = -1  # between texts, and in images
_BITS = 21  # of a token, so that a phrase fits one integer


class Lookup:
    most = MOST_GUESSES

    def __init__(self, texts: Sequence[Tokens]) -> None:
        """The last text is the served prompt, which the reply continues."""
        joined = np.concatenate([part for text in texts for part in ([_GAP], text)]).astype(np.int64).clip(_GAP)
        fields = joined & (2**_BITS - 1)
        phrases = fields[:-2] << 2 * _BITS | fields[1:-1] << _BITS | fields[2:]
        order = np.argsort(phrases)
        self._phrases, self._ends = phrases[order], order + _PHRASE
        self._tokens: list[int] = joined.tolist()
        self._reply_ends: defaultdict[int, list[int]] = defaultdict(list)
        self._source = 0  # where the best match ends

    def add(self, token: int) -> int:
        tokens = self._tokens
        tokens.append(token)
        phrase = sum((part & (2**_BITS - 1)) << _BITS * place for place, part in enumerate(tokens[: -_PHRASE - 1 : -1]))
        begin, end = np.searchsorted(self._phrases, [phrase, phrase + 1])
        latest = np.sort(self._ends[begin:end])[-_CANDIDATES:].tolist() + self._reply_ends[phrase][-_CANDIDATES:]
        self._reply_ends[phrase].append(len(tokens))
        # Among equals, the place that is being copied wins, and then the latest.
        self._source = max([self._source + 1, *reversed(latest)], key=self._match)
        return max(0, self._match(self._source) - _PHRASE + 1)

    def guess_all(self, counts: Mapping["Lookup", int]) -> list[list[int]]:
        return [it.guess(count) for it, count in counts.items()]

    def guess(self, count: int) -> list[int]:
        following = self._tokens[self._source : self._source + count]
        return following[: following.index(_GAP)] if _GAP in following else following

    def _match(self, end: int) -> int:
        tokens = self._tokens
        most = min(end, _LONGEST_MATCH) if end < len(tokens) else 0
        return next((length for length in range(most) if tokens[end - 1 - length] != tokens[-1 - length]), most)
