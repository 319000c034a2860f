"""Text to token ids with byte offsets, and back. Text is always plain: the caller says where reserved tokens stand."""

import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from unicodedata import is_normalized

import numpy as np
from cachetools import LRUCache
from gguf import TokenType
from numpy.typing import NDArray

from pflash.errors import ContextOverflowError
from pflash.models.bpe import build_bpe, is_ordinary, plain_bytes
from pflash.models.known_words import NO_TOKENS, KnownWords
from pflash.models.vocabulary import Vocabulary
from pflash.runtime.cancellation import Cancellation

Tokens = NDArray[np.int32]
Offsets = NDArray[np.int64]  # token i covers the bytes from offsets[i] to offsets[i + 1]

_END_OF_TURN = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_utterance>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma 4 opens the result of its own call
)
_RESERVED_KINDS = {int(TokenType.CONTROL), int(TokenType.USER_DEFINED), int(TokenType.UNKNOWN)}

# Text is encoded in pieces: the library needs hundreds of bytes for each character, and cannot be interrupted.
_PIECE_CHARACTERS, _WINDOW_CHARACTERS = 4096, 16384  # the least and the most
_SHARED_OUT_CHARACTERS = 3 * _PIECE_CHARACTERS  # from so many on, the library's threads all work
_MARGIN_CHARACTERS, _TRIES = 1024, 8
_BLANK_TO_LINE_END = re.compile(r"[^\S\r\n]*[\r\n]")
_BATCH_CHARACTERS = 8 * _PIECE_CHARACTERS * min(16, os.cpu_count() or 1)
_ALWAYS_COUNTED = 1 << 18  # characters or tokens, so that most prompts that are too long are told their length
_SAMPLE_COUNTS, _SAMPLE_CHARACTERS = (16, 128), 500
_REMEMBERED_BYTES, _ENTRY_BYTES = 16 << 20, 600
_Encoded = tuple[Tokens, NDArray[np.int64]]  # with each token's length in bytes
_Piece = str | _Encoded


@dataclass(frozen=True)
class Bounds:
    """When to give up encoding a text. One that is finished may still have more than `tokens`."""

    tokens: int = sys.maxsize
    cancellation: Cancellation = field(default_factory=Cancellation)

    def check(self, count: int) -> None:
        self.cancellation.check()
        if count > max(self.tokens, _ALWAYS_COUNTED):
            raise self.overflow(count)

    def overflow(self, count: int) -> ContextOverflowError:
        message = f"The prompt is over the limit of {self.tokens} tokens: it has about {count}, or more."
        return ContextOverflowError(message, count, self.tokens)


UNBOUNDED = Bounds()


def shared_length(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    differs = first[:count] != second[:count]
    return int(differs.argmax()) if differs.any() else count


def _held_bytes(encoded: _Encoded) -> int:
    """With its text."""
    tokens, lengths = encoded
    return tokens.nbytes + lengths.nbytes + int(lengths.sum()) + _ENTRY_BYTES


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        plain: dict[str, int] = {}
        self.reserved: dict[str, int] = {}  # control tokens, and markup such as <think>
        for token, (text, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True)):
            if kind in _RESERVED_KINDS and text and not is_ordinary(vocabulary, token):
                self.reserved[text] = token
            elif kind != TokenType.UNUSED:
                plain[text] = token
        self.controls = {
            text for text, token in self.reserved.items() if vocabulary.types[token] != TokenType.USER_DEFINED
        }
        self.stop_tokens = {token for role, token in vocabulary.roles.items() if role != "bos"}
        self.stop_tokens |= {known[text] for known in (plain, self.reserved) for text in _END_OF_TURN if text in known}
        self._encoder = build_bpe(vocabulary, plain)
        self._byte_counts = np.array(self._encoder.byte_counts, np.int64)
        self._words = KnownWords(self._encoder, self._run_library, self._source_lengths)
        self._recent_lock, self._all_cores = threading.Lock(), threading.Lock()
        self.remember_at_most(_REMEMBERED_BYTES)

    def remember_at_most(self, size: int) -> None:
        """Bytes of recent texts and their tokens. Every turn of a conversation brings the earlier ones again."""
        self._recent = LRUCache[str, _Encoded](size, _held_bytes)

    def encode(self, text: str, bounds: Bounds = UNBOUNDED) -> tuple[Tokens, Offsets]:
        """The tokens that spell exactly this text, as they would in the middle of a prompt or a reply."""
        return self.encode_parts([text], True, bounds)

    def encode_parts(
        self, parts: Sequence[str | int], continues: bool = False, bounds: Bounds = UNBOUNDED
    ) -> tuple[Tokens, Offsets]:
        """Encodes plain texts and reserved token ids, one after another.

        A vocabulary may want a space before text that follows a reserved token, or that opens the prompt, as the first
        part does unless it `continues` one. That space covers no bytes.
        """
        self.refuse_far_too_long([part for part in parts if isinstance(part, str)], bounds)
        all_tokens, all_lengths, count = [NO_TOKENS], [np.zeros(1, np.int64)], 0
        for batch in _batches(self._pieces(parts, continues)):
            bounds.check(count)
            encoded = self._encode_pieces({piece for piece, _ in batch if isinstance(piece, str)})
            for piece, is_spaced in batch:
                tokens, lengths = encoded[piece] if isinstance(piece, str) else piece
                if len(tokens):
                    all_tokens.append(tokens)
                    all_lengths.append(np.concatenate([lengths[:1] - 1, lengths[1:]]) if is_spaced else lengths)
                    count += len(tokens)
                else:
                    all_lengths[-1] = np.append(all_lengths[-1][:-1], all_lengths[-1][-1] + lengths.sum())
        return np.concatenate(all_tokens), np.cumsum(np.concatenate(all_lengths))

    def refuse_far_too_long(self, texts: Sequence[str], bounds: Bounds) -> None:
        """Judges by samples from all over the texts, and only if they leave no doubt."""
        if (size := sum(map(len, texts))) <= max(_ALWAYS_COUNTED, bounds.tokens // 4):
            return
        if size <= bounds.tokens and sum(len(text.encode()) for text in texts) <= bounds.tokens:
            return
        starts = np.cumsum([0, *map(len, texts)])
        for count in _SAMPLE_COUNTS:
            places = (np.arange(count) + np.random.default_rng(0).random(count)) * size // count
            samples = []
            for place, index in zip(places, np.searchsorted(starts, places, "right") - 1, strict=True):
                begin = int(place - starts[index]) // _SAMPLE_CHARACTERS * _SAMPLE_CHARACTERS
                samples.append(texts[index][begin : begin + _SAMPLE_CHARACTERS])
            # One token of each is put down to its cut.
            totals = (np.array([len(tokens) for tokens in self._run(samples)]) - 1) * size / [*map(len, samples)]
            if totals.mean() <= 1.1 * bounds.tokens:
                return
        if totals.mean() - 4 * totals.std() / len(totals) ** 0.5 > 1.1 * bounds.tokens:
            raise bounds.overflow(int(totals.mean()))

    def token_bytes(self, token: int) -> bytes:
        """What a generated token adds to the reply. Control tokens and padding add nothing."""
        kind = self.vocabulary.types[token] if token < len(self.vocabulary.types) else TokenType.UNUSED
        if kind == TokenType.USER_DEFINED and not is_ordinary(self.vocabulary, token):
            return self.vocabulary.tokens[token].encode()
        return b"" if kind == TokenType.UNUSED else plain_bytes(self.vocabulary, token)

    def spelling(self, token: int) -> bytes:
        """As a client writes it into a prompt."""
        text = self.vocabulary.tokens[token] if token < len(self.vocabulary.tokens) else ""
        return text.encode() if self.reserved.get(text) == token else self.token_bytes(token)

    def forget(self) -> None:
        with self._recent_lock:
            self._recent.clear()
        self._words.forget()

    def _pieces(self, parts: Sequence[str | int], continues: bool) -> Iterator[tuple[_Piece, bool]]:
        """Each with whether it starts with an added space."""
        for part in parts:
            if not isinstance(part, str):
                yield (np.array([part], np.int32), np.array([len(self.vocabulary.tokens[part].encode())])), False
                continues = False
            elif part:
                is_spaced, continues = self.vocabulary.adds_space and not continues, True
                for index, piece in enumerate(self._cut(" " * is_spaced + part)):
                    yield piece, is_spaced and index == 0

    def _cut(self, text: str) -> Iterator[_Piece]:
        start = 0
        while True:
            if end := self._encoder.word_end.search(text, start + _PIECE_CHARACTERS, start + _WINDOW_CHARACTERS):
                yield text[start : end.start()]
                start = end.start()
            elif len(text) - start > _WINDOW_CHARACTERS:
                settled, start = self._settled(text, start)
                yield settled
            else:
                yield text[start:]
                return

    def _settled(self, text: str, start: int) -> tuple[_Encoded, int]:
        """Where no word ends, a window is encoded, and its tokens are kept up to a margin, beyond which what follows
        may still change them. Returns those, and where to go on: at a token from which the margin comes out the same.
        """
        window = text[start : (end := start + _WINDOW_CHARACTERS)]
        if {"\r", "\n"} & set(window[len(window.rstrip()) :]) and _BLANK_TO_LINE_END.match(text, end):
            window += "\n"  # line ends and the blanks between them are one word, however far apart
        tokens, lengths = self._encode_pieces({window})[window]
        data, starts = np.frombuffer(window.encode(), np.uint8), np.cumsum(lengths)[:-1]
        is_option = (lengths[:-1] > 0) & (starts <= len(window[:-_MARGIN_CHARACTERS].encode()))
        is_option[is_option] = data[starts[is_option]] & 0xC0 != 0x80
        for kept in np.flatnonzero(is_option)[: -_TRIES - 1 : -1] + 1:
            margin = data[starts[kept - 1] :].tobytes().decode()
            if len(margin) < len(window) // 2 and np.array_equal(
                self._encode_pieces({margin})[margin][0], tokens[kept:]
            ):
                return (tokens[:kept], lengths[:kept]), start + len(window) - len(margin)
        return self._encode_pieces({text[start:end]})[text[start:end]], end  # no cut here is exact

    def _encode_pieces(self, pieces: set[str]) -> dict[str, _Encoded]:
        with self._recent_lock:
            known = {piece: self._recent[piece] for piece in pieces if piece in self._recent}
        encoded = {piece: (tokens, lengths.astype(np.int64)) for piece, (tokens, lengths) in known.items()}
        new = [piece for piece in pieces if piece not in encoded]
        # Long texts take turns, since side by side they would all be late. Short ones never queue.
        with self._all_cores if sum(map(len, new)) >= _SHARED_OUT_CHARACTERS else nullcontext():
            return encoded | self._encode_new(new) if new else encoded

    def _encode_new(self, new: list[str]) -> dict[str, _Encoded]:
        found, encoded = self._run(new), {}
        for piece, tokens, lengths in zip(new, found, self._source_lengths(new, found), strict=True):
            encoded[piece] = tokens, lengths
            # Copies, or the cache would hold on to those of the whole batch. It refuses what is larger than itself.
            with self._recent_lock, suppress(ValueError):
                self._recent[piece] = tokens.copy(), lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        return encoded

    def _run(self, texts: list[str]) -> list[Tokens]:
        return self._words.encode(texts) if sum(map(len, texts)) >= _PIECE_CHARACTERS else self._run_library(texts)

    def _run_library(self, texts: list[str]) -> list[Tokens]:
        if sum(map(len, texts)) < _SHARED_OUT_CHARACTERS:
            encodings = [self._encoder.bpe.encode(text) for text in texts]
        else:
            encodings = self._encoder.bpe.encode_batch_fast(texts)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _source_lengths(self, texts: list[str], encoded: list[Tokens]) -> list[NDArray[np.int64]]:
        """The bytes that each token covers. Of a text without tokens, the one length is the text's."""
        lengths, cuts = self._byte_counts[np.concatenate([NO_TOKENS, *encoded])], np.cumsum([0, *map(len, encoded)])
        sizes = np.diff(np.append(0, lengths.cumsum())[cuts]).tolist()
        return [
            lengths[begin:end] if self._is_spelled(text, size) else self._lengths_by_offsets(text)
            for text, size, (begin, end) in zip(texts, sizes, pairwise(cuts.tolist()), strict=True)
        ]

    def _is_spelled(self, text: str, token_bytes: int) -> bool:
        return token_bytes == len(text.encode()) and (not self._encoder.composes or is_normalized("NFC", text))

    def _lengths_by_offsets(self, text: str) -> NDArray[np.int64]:
        """With composed characters, or bytes that have no token, only the library's slower offsets can tell."""
        source = np.frombuffer(text.encode(), np.uint8)
        character_starts = np.flatnonzero(source & 0xC0 != 0x80)
        spans = self._encoder.bpe.encode_batch([text])[0].offsets  # unlike `encode`, it lets other threads run
        starts = np.maximum.accumulate(character_starts[[start for start, _ in spans]])
        return np.diff(starts[1:], prepend=0, append=len(source))


def _batches(pieces: Iterator[tuple[_Piece, bool]]) -> Iterator[list[tuple[_Piece, bool]]]:
    batch, size = [], 0
    for piece, is_spaced in pieces:
        batch.append((piece, is_spaced))
        size += 32 + (len(piece) if isinstance(piece, str) else int(piece[1].sum()))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
