"""From texts to vectors, many texts to a pass."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.models.encoder.file import EncoderFile
from pflash.models.hub import locate_model
from pflash.runtime.devices import Device

Vectors = NDArray[np.float32]  # [text][width]
_Ids = NDArray[np.int32]

_MARKS = 2  # around each piece
_GPU_PASS_ROWS, _CPU_PASS_ROWS = 8192, 256
_PART_CHARACTERS, _BATCH_CHARACTERS = 4096, 1 << 19
# No token spans a space, so only a longer run without one can come out differently.
_PART = re.compile(rf".{{1,{_PART_CHARACTERS}}}(?=[ \n]|\Z)|.{{{_PART_CHARACTERS}}}", re.DOTALL)


@dataclass(frozen=True)
class Pieces:
    """Texts as the model reads them: each in as few pieces as fit its window, of equal length and with their marks."""

    tokens: NDArray[np.int32]  # of all pieces, end to end
    lengths: NDArray[np.int64]  # per piece
    counts: NDArray[np.int64]  # of pieces, per text


class Encoder:
    """A text's vector does not depend on the other texts of a call. Vectors are not scaled to length 1."""

    def __init__(self, model: EncoderFile, device: Device) -> None:
        self.model, self.width, self.fingerprint = model, model.shape.width, model.fingerprint
        self._native, self._is_on_gpu = model.load(device.backend), device.is_gpu
        self._pass_rows = pass_rows(model, device.is_gpu)
        self._tokenizer = model.tokenizer

    @classmethod
    def open(cls, name: str, device: Device, cache_dir: Path) -> "Encoder":
        """`name` is a GGUF path or hf:owner/repo[:type]."""
        return cls(EncoderFile(locate_model(name, cache_dir)), device)

    def embed(self, texts: Sequence[str], adapted: bool = False) -> Vectors:
        """`adapted` reads with the model's adapter."""
        return self.read(self.cut(texts), adapted)

    def cut(self, texts: Sequence[str]) -> Pieces:
        """Needs no device, so any thread may call it."""
        ids, sizes = self._tokenize(texts)
        counts = np.maximum(1, -(-sizes // (self.model.shape.window - _MARKS)))
        text = np.repeat(np.arange(len(texts)), counts)
        rank = np.arange(len(text)) - _starts(counts)[text]
        lengths = _MARKS + sizes[text] // counts[text] + (rank < sizes[text] % counts[text])
        starts, tokens = _starts(lengths), np.full(lengths.sum(), -1, np.int32)
        tokens[starts], tokens[starts + lengths - 1] = self.model.vocabulary.opening, self.model.vocabulary.closing
        tokens[tokens < 0] = ids
        return Pieces(tokens, lengths, counts)

    def read(self, pieces: Pieces, adapted: bool = False, pause: Callable[[], None] = lambda: None) -> Vectors:
        """`pause` is called before each pass. A text of several pieces gets their mean, weighted by length."""
        blocks = self.model.block_range(adapted)
        lengths, starts, ends = pieces.lengths, _starts(pieces.lengths), np.cumsum(pieces.lengths)
        passes, first = [], 0
        while first < len(lengths):
            end = int(np.searchsorted(ends, starts[first] + self._pass_rows, "right"))
            passes.append(
                (*self._filled(pieces.tokens[starts[first] : ends[end - 1]], lengths[first:end]), end - first)
            )
            first = end
        # NumPy lets go of Python's lock, and the device would wait while it is won back. So none runs between passes.
        found = [np.zeros(0, np.float32)]
        for tokens, sizes, count in passes:
            pause()
            found.append(self._native.embed(tokens, sizes, *blocks)[: count * self.width])
        vectors = np.concatenate(found).reshape(-1, self.width)
        if len(vectors) == len(pieces.counts):
            return vectors
        firsts = _starts(pieces.counts)
        pooled = vectors[firsts]
        for text in np.flatnonzero(pieces.counts > 1):
            own = slice(firsts[text], firsts[text] + pieces.counts[text])
            pooled[text] = np.average(vectors[own], 0, lengths[own])
        return pooled

    def _tokenize(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All tokens, and each text's count. The library needs hundreds of bytes a character, so it is given parts."""
        parts = [_PART.findall(text) if len(text) > _PART_CHARACTERS else [text] for text in texts]
        flat = list(chain.from_iterable(parts))
        batch_of = np.cumsum([len(part) for part in flat]) // _BATCH_CHARACTERS
        tokens, ends = array("i"), [0]
        for begin, end in pairwise([0, *np.flatnonzero(np.diff(batch_of)) + 1, len(flat)]):
            for encoding in self._tokenizer.encode_batch_fast(flat[begin:end]):
                tokens.fromlist(encoding.ids)
                ends.append(len(tokens))
        return np.asarray(tokens, np.int32), np.diff(np.array(ends)[np.cumsum([0, *map(len, parts)])])

    def _filled(self, tokens: _Ids, lengths: NDArray[np.int64]) -> tuple[_Ids, _Ids]:
        """A GPU's library chooses its order of sums by a product's shape, so there all passes are filled to one."""
        spare, window = (self._pass_rows - len(tokens)) * self._is_on_gpu, self.model.shape.window
        filler = np.diff(np.append(np.arange(0, spare, window), spare))
        return np.append(tokens, np.zeros(spare, np.int32)), np.concatenate([lengths, filler], dtype=np.int32)


def pass_rows(model: EncoderFile, is_on_gpu: bool) -> int:
    return max(model.shape.window, _GPU_PASS_ROWS if is_on_gpu else _CPU_PASS_ROWS)


def after_largest_pass(model: EncoderFile, backend: _native.Backend, is_on_gpu: bool) -> _native.Encoder:
    """For the memory plan: as many texts as a pass can hold."""
    native, rows = model.load(backend), pass_rows(model, is_on_gpu)
    lengths = np.diff(np.append(np.arange(0, rows, _MARKS), rows))
    for adapted in {False, bool(model.adapter)}:
        native.embed(np.zeros(rows, np.int32), lengths, *model.block_range(adapted))
    return native


def _starts(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(sizes) - sizes
