"""Splits texts into words, all at once."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pflash import _native

Numbers = NDArray[np.int64]

_GAP, _DIGIT = range(2)  # and the other groups of _KINDS; see csrc/score/terms.h
# Thai, Lao, Burmese, Khmer, kana, Chinese characters and Hangul: any two neighbours stand in for a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_VOWEL_SIGNS = "\u0900-\u0963\u0970-\u0dff"  # of Indic scripts, which \w leaves out
_KINDS = re.compile(rf"(\d)|([{UNSPACED}])|([^\W_]|[{_VOWEL_SIGNS}])")
_LONGEST = 64  # letters or digits that tell words apart


class Spelling:
    """Words are in lower case. Identifiers fall into their parts, and a number such as 1.2 stays whole."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        plain = _folded(texts)
        self._text = " ".join(plain)
        self._codes = np.frombuffer(self._text.encode("utf-32-le"), np.uint32)
        self._kinds = _kinds(self._codes)
        self._begins, self._ends = _native.spell_words(self._codes, self._kinds.tobytes())
        # Of each text's words, then their count.
        self.starts: Numbers = np.searchsorted(self._begins, np.cumsum([0, *(len(text) + 1 for text in plain)]))

    def words(self, chosen: Numbers | slice = slice(None)) -> list[str]:
        text, begins, ends = self._text, self._begins[chosen].tolist(), self._ends[chosen].tolist()
        return [text[begin:end] for begin, end in zip(begins, ends, strict=True)]

    def numbered(self, chosen: Numbers | slice = slice(None), letters: int = _LONGEST) -> tuple[Numbers, Numbers]:
        """Numbers the words by their first letters, or by all their digits. With the first word of each number."""
        begins = self._begins[chosen]
        longest = np.where(self._kinds[self._codes[begins]] == _DIGIT, _LONGEST, letters)
        return _native.number_ranges(self._codes, begins, np.minimum(self._ends[chosen], begins + longest))


def _folded(texts: Sequence[bytes]) -> list[str]:
    """With a space wherever a capital follows a small letter."""
    data = np.frombuffer(b"\0".join(text.replace(b"\0", b" ") for text in texts), np.uint8)
    humps = np.flatnonzero((data[:-1] - np.uint8(ord("a")) < 26) & (data[1:] - np.uint8(ord("A")) < 26))
    parts = np.insert(data, humps + 1, ord(" ")).tobytes().split(b"\0")
    return [unicodedata.normalize("NFKC", part.decode(errors="ignore")).casefold() for part in parts]


@cache
def _kind(code: int) -> int:
    match = _KINDS.match(chr(code))
    return (match and match.lastindex) or _GAP


def _kinds(codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """By character, as far as these go."""
    table = np.zeros(max(128, int(codes.max(initial=0)) + 1), np.uint8)
    table[:128] = table[codes[codes >= 128]] = 1
    present = np.flatnonzero(table)
    table[present] = [_kind(code) for code in present.tolist()]
    return table
