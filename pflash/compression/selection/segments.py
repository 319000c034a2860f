"""Cuts a prompt into the segments that are kept or dropped whole. Cuts are token positions, from 0 to the length."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from pflash.compression.selection.scores import Boundaries
from pflash.config.settings import Settings
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt, Span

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
_FEWEST_BOUNDARIES = 4  # with fewer, the probe does not understand this text


def segment_tokens(settings: Settings, length: int) -> int:
    return settings.segment_tokens or (128 if length < 500 else 512 if length < 3000 else 1024)


def cuts_follow_text(settings: Settings) -> bool:
    return settings.segments == "auto" and settings.profile != "builtin"


@dataclass(frozen=True)
class Segmenter:
    prompt: Prompt
    settings: Settings
    main: Span  # the main query window
    open_suffix: bool = False
    boundaries: Boundaries | None = None

    @cached_property
    def kind(self) -> str:
        if (found := self.boundaries) and self.settings.segments != "fixed":
            starts = found.starts > found.rules.threshold
            among_keys = starts[1 : self.main.begin].sum() + self.open_suffix * starts[self.main.end :].sum()
            if self.settings.segments == "probe" or among_keys >= _FEWEST_BOUNDARIES:
                return "probe"
        return "text" if cuts_follow_text(self.settings) else "fixed"

    def cuts(self, pinned: Mask) -> Cuts:
        if self.kind == "probe":
            return self.probe_cuts(pinned)
        size = segment_tokens(self.settings, len(self.prompt))
        return text_cuts(self.prompt, pinned, size) if self.kind == "text" else grid_cuts(len(self.prompt), size)

    def mandatory_tokens(self, pinned: Mask) -> int:
        return tokens_touching(self.cuts(pinned), pinned) if self.kind == "fixed" else int(pinned.sum())

    def probe_cuts(self, pinned: Mask) -> Cuts:
        assert self.boundaries is not None
        rules = self.boundaries.rules
        starts, successors = self._starts
        cuts = [0]
        for forced in sorted({*_pin_edges(pinned), *self.main, len(pinned)} - {0}):
            index, stop = bisect_left(starts, cuts[-1] + rules.shortest), bisect_left(starts, forced)
            while index < stop:
                cuts.append(starts[index])
                index = successors[index]
            cuts.append(forced)

        for index in np.flatnonzero(np.diff(cuts) > rules.longest).tolist():
            begin, end = cuts[index : index + 2]
            while end - begin > rules.longest:
                first = begin + max(rules.shortest, rules.longest // 2)
                options = self._split_preference[first : max(0, min(end - rules.shortest, begin + rules.longest) + 1)]
                begin = first + int(options.argmax()) if len(options) else begin + rules.longest
                cuts.append(begin)
        return np.sort(cuts)

    @cached_property
    def _starts(self) -> tuple[list[int], list[int]]:
        """Where the probe sees a unit start, and for each the index of the next that is far enough from it."""
        assert self.boundaries is not None
        starts = np.flatnonzero(self.boundaries.starts > self.boundaries.rules.threshold)
        return starts.tolist(), np.searchsorted(starts, starts + self.boundaries.rules.shortest).tolist()

    @cached_property
    def _split_preference(self) -> NDArray[np.float64]:
        """The sub-unit probability; if splits align with lines, after a blank line above all, then after a newline."""
        assert self.boundaries is not None
        preference = self.boundaries.splits.astype(np.float64)
        if self.boundaries.rules.line_aligned:
            for newlines in _newlines(self.prompt.rendering.text):
                following = np.searchsorted(self.prompt.offsets, newlines, "right")
                preference[following[following < len(preference)]] += 2
        return preference


@lru_cache(maxsize=1)  # the scorer and the view each cut the prompt
def _newlines(text: bytes) -> tuple[Cuts, Cuts]:
    """All of them, and those that end a run of blank lines."""
    blank_ends = np.array([match.end() - 1 for match in _TEXT_ENDS[0].finditer(text)], np.int64)
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), blank_ends


def tokens_touching(cuts: Cuts, pinned: Mask) -> int:
    return int(np.diff(cuts)[np.logical_or.reduceat(pinned, cuts[:-1])].sum())


def _pin_edges(pinned: Mask) -> list[int]:
    return (np.flatnonzero(pinned[1:] != pinned[:-1]) + 1).tolist()


def grid_cuts(length: int, size: int) -> Cuts:
    return np.append(np.arange(0, length, min(size, length)), length)


def text_cuts(prompt: Prompt, pinned: Mask, size: int) -> Cuts:
    """Segments of at most `size` tokens that end, where they can, with a paragraph, a line, a sentence or a word."""
    quality = _cut_quality(prompt)
    shortest = max(1, size // 4)
    cuts = [0]
    for forced in (*_pin_edges(pinned), len(prompt)):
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
