"""Cuts a message into the units that are paged: its segments, moved back to the starts of their lines."""

from dataclasses import dataclass

import numpy as np

from pflash.compression.selection.segments import segment_tokens
from pflash.compression.views.layout import Layout, Positions
from pflash.compression.views.lazy import lazy
from pflash.compression.views.scene import Scene
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import MessageSpan

_EDGE_LINES = 2


@dataclass(frozen=True)
class Units:
    message: int
    layout: Layout
    cuts: Positions  # bytes, from 0 to the text's length
    tokens: Positions  # of the target, per unit
    fixed: Mask  # per unit: always kept, and free
    lead_end: int  # the byte at which the note goes

    @classmethod
    def of(cls, scene: Scene, span: MessageSpan) -> "Units":
        scene.models.cancellation.check()
        units: Units = scene.units.get(span.message) or scene.units.setdefault(span.message, cls._cut(scene, span))
        return units

    @classmethod
    def _cut(cls, scene: Scene, span: MessageSpan) -> "Units":
        layout = Layout.best(span.role, scene.chat.messages[span.message].data)
        at_lines, in_lines = _move_to_lines(scene, span, layout)
        starts = layout.line_starts
        lead_end = starts[_EDGE_LINES] if len(starts) > _EDGE_LINES else len(layout.text)
        lead_end = max(span.message_offset, min(lead_end, layout.bodies[0].end, *in_lines[:1]))
        trail_begin = max(starts[-_EDGE_LINES:][0], layout.bodies[-1].begin, *in_lines[-1:])

        edges = [0, lead_end, trail_begin, *np.ravel(layout.bodies), len(layout.text)]
        cuts = np.unique(np.concatenate([edges, at_lines, in_lines]).astype(np.int64))
        pins_before = scene.pins_before[scene.prompt.positions(span.message, cuts)]
        begins = cuts[:-1]
        fixed = (np.diff(pins_before) > 0) | (begins < lead_end) | (begins >= trail_begin) | ~layout.is_in_body(begins)
        return cls(span.message, layout, cuts, scene.unit_tokens(span.message, cuts), fixed, int(lead_end))

    @lazy
    def optional_tokens(self) -> int:
        return int(self.tokens[~self.fixed].sum())


def _move_to_lines(scene: Scene, span: MessageSpan, layout: Layout) -> tuple[Positions, list[int]]:
    """The cuts at line starts, and those that stay inside a line because it is longer than a segment."""
    first, end = np.searchsorted(scene.segment_cuts, [span.content.begin + 1, span.content.end])
    cuts = scene.segment_cuts[first:end] - span.content.begin + span.message_offset
    cuts = cuts[layout.is_in_body(cuts)]
    lines = layout.line_at(cuts)
    begins, ends = layout.line_starts[lines], layout.line_ends[lines]
    tokens = scene.prompt.positions(span.message, ends) - scene.prompt.positions(span.message, begins)
    is_long = tokens > segment_tokens(scene.settings, len(scene.prompt))
    at_end = is_long & (cuts >= ends - 1)  # at most a CR is left of the line
    inside = is_long & ~at_end & (cuts > begins)
    at_lines = layout.line_starts[np.minimum(lines + at_end, len(layout.line_starts) - 1)]
    return at_lines[~inside], [layout.safe_cut(int(cut)) for cut in cuts[inside]]
