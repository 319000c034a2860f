"""Text to token ids with byte offsets, and back. Text is always plain: the caller says where reserved tokens stand."""

import re
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from cachetools import LRUCache
from gguf import TokenType
from numpy.typing import NDArray

from pflash.models.encoders import build_encoder, plain_bytes
from pflash.models.vocabulary import Vocabulary

Tokens = NDArray[np.int32]
Offsets = NDArray[np.int64]  # token i covers the bytes from offsets[i] to offsets[i + 1]

_END_OF_TURN = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")

# Nearly every vocabulary ends a word here, so long text can be cut and encoded on all cores.
_WORD_END = re.compile(r"(?<=[A-Za-z])[ \n]")
_PIECE_CHARACTERS = 4096
_REMEMBERED_TOKENS = 1 << 21
_Encoded = tuple[Tokens, NDArray[np.int64]]  # with each token's length in bytes


def shared_length(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    differs = first[:count] != second[:count]
    return int(differs.argmax()) if differs.any() else count


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        plain: dict[str, int] = {}
        self.reserved: dict[str, int] = {}  # control tokens, and markup such as <think>
        for token, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN) and text:
                self.reserved[text] = token
            elif kind != TokenType.UNUSED:
                plain[text] = token
        self.controls = {
            text for text, token in self.reserved.items() if vocabulary.types[token] != TokenType.USER_DEFINED
        }
        self.stop_tokens = {token for role, token in vocabulary.roles.items() if role != "bos"}
        self.stop_tokens |= {self.reserved[text] for text in _END_OF_TURN if text in self.reserved}
        self._encoder = build_encoder(vocabulary, plain)
        self._byte_counts = np.array(self._encoder.byte_counts, np.int64)
        # Every turn of a conversation brings the earlier ones again.
        self._recent = LRUCache[str, _Encoded](_REMEMBERED_TOKENS, lambda encoded: len(encoded[0]) + 32)
        self._recent_lock = threading.Lock()

    def encode(self, text: str) -> tuple[Tokens, Offsets]:
        """The tokens that spell exactly this text, as they would in the middle of a prompt or a reply."""
        return self.encode_parts([text], continues=True)

    def encode_parts(self, parts: Sequence[str | int], continues: bool = False) -> tuple[Tokens, Offsets]:
        """Encodes plain texts and reserved token ids, one after another.

        A vocabulary may want a space before text that follows a reserved token, or that opens the prompt, as the first
        part does unless it `continues` one. That space covers no bytes.
        """
        pieces: list[str | int] = []
        spaced = set()
        for part in parts:
            if isinstance(part, str) and part:
                if self.vocabulary.adds_space and not continues:
                    spaced.add(len(pieces))
                    part = " " + part
                pieces += _cut(part) if self._encoder.ends_words else [part]
                continues = True
            elif not isinstance(part, str):
                pieces.append(part)
                continues = False
        encoded = self._encode_pieces({piece for piece in pieces if isinstance(piece, str)})
        all_tokens, all_lengths = [np.zeros(0, np.int32)], [np.zeros(1, np.int64)]
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                tokens, lengths = encoded[piece]
                if index in spaced:
                    lengths = np.concatenate([lengths[:1] - 1, lengths[1:]])
            else:
                tokens, lengths = np.array([piece], np.int32), np.array([len(self.vocabulary.tokens[piece].encode())])
            if len(tokens):
                all_tokens.append(tokens)
                all_lengths.append(lengths)
            elif isinstance(piece, str):
                all_lengths[-1] = np.append(all_lengths[-1][:-1], all_lengths[-1][-1] + len(piece.encode()))
        return np.concatenate(all_tokens), np.cumsum(np.concatenate(all_lengths))

    def token_bytes(self, token: int) -> bytes:
        """What a generated token adds to the reply. Control tokens and padding add nothing."""
        kind = self.vocabulary.types[token] if token < len(self.vocabulary.types) else TokenType.UNUSED
        if kind == TokenType.USER_DEFINED:
            return self.vocabulary.tokens[token].encode()
        return b"" if kind == TokenType.UNUSED else plain_bytes(self.vocabulary, token)

    def forget(self) -> None:
        with self._recent_lock:
            self._recent.clear()

    def _encode_pieces(self, pieces: set[str]) -> dict[str, _Encoded]:
        with self._recent_lock:
            encoded = {piece: self._recent[piece] for piece in pieces if piece in self._recent}
        new = [piece for piece in pieces if piece not in encoded]
        for piece, encoding in zip(new, self._encoder.bpe.encode_batch_fast(new), strict=True):
            tokens = np.array(encoding.ids, np.int32)
            encoded[piece] = tokens, self._source_lengths(piece, tokens)
            with self._recent_lock, suppress(ValueError):  # too long to remember
                self._recent[piece] = encoded[piece]
        return encoded

    def _source_lengths(self, text: str, tokens: Tokens) -> NDArray[np.int64]:
        source = np.frombuffer(text.encode(), np.uint8)
        lengths = self._byte_counts[tokens]
        if lengths.sum() == len(source) and (not self._encoder.composes or unicodedata.is_normalized("NFC", text)):
            return lengths
        # Composed characters, or bytes that have no token: only the library's slower character offsets can tell.
        character_starts = np.flatnonzero(source & 0xC0 != 0x80)
        spans = self._encoder.bpe.encode(text).offsets
        starts = np.maximum.accumulate(character_starts[[start for start, _ in spans]])
        return np.diff(starts[1:], prepend=0, append=len(source))


def _cut(text: str) -> Iterator[str]:
    start = 0
    while end := _WORD_END.search(text, start + _PIECE_CHARACTERS):
        yield text[start : end.start()]
        start = end.start()
    yield text[start:]
