"""What stands in a paged message for the text that it lacks: a marker for each gap, and a note to the model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.priorities import Priority
from pflash.compression.views.scene import Scene
from pflash.compression.views.units import Units
from pflash.compression.views.view import Excerpt, Piece, Pieces
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Span

SEAM_TOKENS = 2  # text can be tokenised differently next to something inserted
_TERSE, _BRIEF = "[...]\n", "[omitted]\n"
_TIGHT_RATIO = 0.3  # below it, line numbers would take a tenth to a quarter of the budget
_COUNT = re.compile(r"^[\d,]+ ")


@dataclass(frozen=True)
class Markers:
    scene: Scene
    to_fit: bool = False  # the context sets the budget
    is_terse: bool = False  # there is no room for notes and line numbers
    names_folds: bool = True
    is_brief: bool = False  # gaps have no line numbers

    @property
    def has_notes(self) -> bool:
        return not (self.is_terse or self.scene.settings.stands_alone)

    def suited_to(self, group: Sequence[Units]) -> "Markers":
        """A tight ratio pays for line numbers only if the text has its own, or a later turn may ask for those lines."""
        settings, messages = self.scene.settings, self.scene.chat.messages
        is_tight = settings.ratio_is_explicit and keep_ratio(settings, len(self.scene.raw)) < _TIGHT_RATIO
        if not (is_tight and settings.stands_alone) or any(it.fold for units in group for it in units.stretches):
            return self
        return replace(self, is_brief=all(messages[it.message].role != "tool" and it.layout.is_bare for it in group))

    def overhead(self, group: Sequence[Units]) -> int:
        """What the notes and markers cost if every optional unit is dropped."""
        gaps = sum(count_gaps(units.fixed) for units in group)
        return self.note_tokens(group) + gaps * self.gap_tokens(group)

    def note_tokens(self, group: Sequence[Units]) -> int:
        notes = (it.layout.inserted("\n" + self._note(it, len(it.layout.line_starts))) for it in group)
        return sum(self.scene.count(note) + SEAM_TOKENS for note in notes) if self.has_notes else 0

    def gap_tokens(self, group: Sequence[Units]) -> int:
        """Of the longest marker that any of them could get."""
        layout = max((units.layout for units in group), key=lambda layout: layout.escaped)
        forms = {self._marker(what) for units in group for what in units.layout.longest_descriptions}
        return max(self.scene.count(layout.inserted("\n" + form)) for form in forms) + SEAM_TOKENS

    def fold_tokens(self, group: Sequence[Units]) -> int:
        """At most, beyond the one marker of each gap."""
        folds = [units.layout.inserted(f": {it.fold}") for units in group for it in units.stretches if it.fold]
        return self.scene.count("".join(folds)) + len(folds) * self.gap_tokens(group) if folds else 0

    def around(self, units: Units, kept: Mask) -> Pieces:
        layout, gaps = units.layout, list(self._gaps(units, kept))
        insertions = [(gap, self._marker(layout.describe(gap), words)) for gap, words in gaps]
        if self.has_notes:
            touched = np.zeros(len(layout.line_starts), np.bool_)
            for lines in (layout.lines_of(gap) for gap, _ in gaps):
                touched[lines.start : lines.stop] = True
            insertions.insert(0, (Span(units.lead_end, units.lead_end), self._note(units, int((~touched).sum()))))

        pieces: list[Piece] = []
        position = -1
        for gap, text in insertions:
            if gap.begin > position:
                pieces.append(Excerpt(units.message, max(0, position), gap.begin))
                text = text if gap.begin == 0 or layout.starts_line(gap.begin) else "\n" + text
            pieces.append(layout.inserted(text))
            position = gap.end
        return (*pieces, Excerpt(units.message, position, len(layout.text)))

    def _gaps(self, units: Units, kept: Mask) -> Iterator[tuple[Span, str]]:
        """Each fold is a gap of its own, with its words."""
        is_named = np.array([bool(it.fold) and self.names_folds and not self.is_terse for it in units.stretches])
        keys = np.where(kept, -2, np.where(is_named[units.owners], units.owners, -1)).tolist()
        cuts, unit = units.cuts.tolist(), 0
        for key, run in groupby(keys):
            gap = Span(cuts[unit], cuts[unit := unit + len(list(run))])
            if key >= 0:
                stretch = units.stretches[key]  # its count holds only if none of it is shown
                pattern = _COUNT.sub("", stretch.fold) * (stretch.priority == Priority.UNWANTED)  # else gaps are many
                yield gap, stretch.fold if stretch.span == gap else pattern
            elif key == -1:
                yield gap, ""

    def _note(self, units: Units, remaining: int) -> str:
        call, why = self.scene.tools.answered.get(units.message), " to fit the context" * self.to_fit
        counts = f"{remaining}/{len(units.layout.line_starts)} lines are whole"
        advice = ", or repeat the call, or read that range of lines" * bool(call and call.only_looks)
        return f"[Shortened by the server{why}; {counts}. If the answer may lie in a gap, say so{advice}.]\n"

    def _marker(self, what: str, words: str = "") -> str:
        if self.is_terse or self.is_brief:
            return _TERSE if self.is_terse else _BRIEF
        return f"[{what} omitted{': ' * bool(words)}{words}]\n"


def count_gaps(kept: Mask) -> int:
    return int((np.diff(kept.astype(np.int8), prepend=1) < 0).sum())
