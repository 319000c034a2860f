"""Finds the lines of earlier regions that a new message shows again."""

from collections import Counter
from dataclasses import replace

import numpy as np

from pflash.compression.views.layout import Layout
from pflash.compression.views.scene import Scene
from pflash.compression.views.view import Region, View

_RUN = 3  # this many equal lines in a row are a match
_COMMON = 32  # a line that a region has more often than this says nothing


def is_reread(scene: Scene, regions: tuple[Region, ...], message: int) -> bool:
    lines = _new_lines(scene, message)
    return any(_Match(scene, region, lines).covers_half_of_new for region in regions)


def with_shown_lines_held(scene: Scene, view: View, since: int) -> View:
    """Takes in what the messages from `since` on show of earlier regions, if they are served whole."""
    regions = view.regions
    for message in range(since, scene.last + 1):
        if message not in view.shortened and _could_match(scene, message, lines := _new_lines(scene, message)):
            regions = tuple(
                region.holding(_Match(scene, region, lines).shown_units())
                if region.omitted and region.message < message
                else region
                for region in regions
            )
    return replace(view, regions=regions)


def _could_match(scene: Scene, message: int, lines: list[bytes]) -> bool:
    return len(lines) >= _RUN or message in (turn.message for turn in scene.droppable)


def _new_lines(scene: Scene, index: int) -> list[bytes]:
    message = scene.chat.messages[index]
    layout = Layout.best("tool", message.data)
    return [line for line in layout.lines() if line.strip()]


class _Match:
    def __init__(self, scene: Scene, region: Region, new_lines: list[bytes]) -> None:
        self._region = region
        self._layout = Layout(scene.chat.messages[region.message].data, region.layout)
        lines = self._layout.lines()
        counts = Counter(lines)
        self._informative = [index for index, line in enumerate(lines) if line.strip() and counts[line] <= _COMMON]
        self._old = [lines[index] for index in self._informative]
        self._new = [line for line in new_lines if counts[line] <= _COMMON]

    @property
    def covers_half_of_new(self) -> bool:
        if not self._new:
            return False
        # Minified text has too few lines for a run, so there only an exact repeat counts.
        return self._new == self._old or 2 * len(_in_shared_runs(self._new, self._old)) >= len(self._new)

    def shown_units(self) -> list[int]:
        matched = range(len(self._old)) if self._new == self._old else _in_shared_runs(self._old, self._new)
        states = np.zeros(len(self._layout.line_starts), np.int8)
        states[self._informative] = -1
        states[[self._informative[index] for index in matched]] = 1
        cuts = np.array(self._region.cuts)
        spans = zip(self._layout.line_at(cuts[:-1]), self._layout.line_at(cuts[1:] - 1), strict=True)
        found = (states[first : last + 1] for first, last in spans) if matched else ()
        return [unit for unit, lines in enumerate(found) if lines.min() >= 0 and lines.max() > 0]


def _in_shared_runs(lines: list[bytes], others: list[bytes]) -> set[int]:
    known = set(zip(*(others[offset:] for offset in range(_RUN)), strict=False))
    runs = zip(*(lines[offset:] for offset in range(_RUN)), strict=False)
    return {start + offset for start, run in enumerate(runs) if run in known for offset in range(_RUN)}
