"""Cuts a prompt into the segments that are kept or dropped whole. Cuts are token positions, from 0 to the length."""

import re

import numpy as np
from numpy.typing import NDArray

from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt

Cuts = NDArray[np.int64]

# Best first. A cut follows the match.
_TEXT_ENDS = [
    re.compile(pattern)
    for pattern in (
        rb"\n(?:[ \t\r]*\n)+",
        rb"\n",
        rb"[.!?][\"')\]]?(?= )|" + "|".join("。！？").encode(),
    )
]


def grid_cuts(length: int, size: int) -> Cuts:
    return np.append(np.arange(0, length, min(size, length)), length)


def text_cuts(prompt: Prompt, pinned: Mask, size: int) -> Cuts:
    """Segments of at most `size` tokens that end, where they can, with a paragraph, a line, a sentence or a word."""
    quality = _cut_quality(prompt)
    shortest = max(1, size // 4)
    cuts = [0]
    for forced in (*np.flatnonzero(pinned[1:] != pinned[:-1]) + 1, len(prompt)):
        while forced - cuts[-1] > size:
            options = quality[cuts[-1] + shortest : cuts[-1] + size + 1]
            cuts.append(cuts[-1] + size - int(np.argmax(options[::-1])))  # the last of the best
        cuts.append(int(forced))
    return np.array(cuts)


def _cut_quality(prompt: Prompt) -> NDArray[np.int8]:
    """Per position, how good a cut before that token is."""
    text = prompt.rendering.text
    next_bytes = np.frombuffer(text + b" ", np.uint8)[prompt.offsets]
    quality: NDArray[np.int8] = (next_bytes == ord(" ")).astype(np.int8)
    for rank, pattern in enumerate(reversed(_TEXT_ENDS), start=2):
        ends = np.array([match.end() for match in pattern.finditer(text)], np.int64)
        quality[np.searchsorted(prompt.offsets, ends, "right") - 1] = rank
    return quality
