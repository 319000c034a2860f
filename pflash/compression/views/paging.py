"""Shortens messages to what the request needs, and to the best of the rest that their budget holds."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pflash.compression.selection.budget import VAGUE_WIDENING, keep_ratio, widened
from pflash.compression.selection.candidates import walk
from pflash.compression.selection.scores import Mass
from pflash.compression.views.layout import Positions
from pflash.compression.views.lazy import lazy
from pflash.compression.views.markers import Markers, count_gaps
from pflash.compression.views.priorities import Priority
from pflash.compression.views.ranks import by_topic, evenly
from pflash.compression.views.scene import Scene, mass_by_unit
from pflash.compression.views.units import Units
from pflash.compression.views.view import Region, View
from pflash.prompt.pins import Mask, spans_of

_UNAFFORDABLE = 1 << 40
_GUESSES = 0.3  # of the share that the scorer wants
_DOUBTED = (0.8, 0.96), (2.2, 0)  # the judge's confidence in a lookup, and the least multiple of the keep ratio
_IF_UNCLEAR = (0.75, 1), (0, 0.1)  # by the needed part, what that confidence loses: there may be several answers
_GUESSING = 0.3  # from this wanted share on, no passage is much likelier than the rest
_LIKELY = 2  # times the median score
_FINE_TOKENS = 36
_FOR_PASSAGES = 0.4  # of a ceiling, beside the stretches on a topic
_BY_KIND = (Priority.REPEATED, Priority.WHOLE, Priority.URGENT, Priority.INSTRUCTION)


def page(scene: Scene, group: Sequence[Units], markers: Markers, ceiling: int | None) -> View:
    """The messages share one budget, which gives way to what is needed. A ceiling does so only to the markers."""
    markers = markers.suited_to(group)
    if ceiling is not None and (words := markers.fold_tokens(group)):
        markers = replace(markers, names_folds=2 * words <= ceiling)
        ceiling -= words * markers.names_folds
    chosen = _Budget(scene, group, markers).spend(ceiling)
    optional_tokens = sum(units.optional_tokens for units in group)
    cap = min(cap_for(scene, group), optional_tokens if ceiling is None else ceiling)
    shortened, regions = {}, []
    for units, picked in zip(group, chosen, strict=True):
        if not picked.all():
            kept = _without_stray_blanks(units, picked)
            share = cap * units.optional_tokens // max(1, optional_tokens)
            cuts, held = tuple(units.cuts.tolist()), tuple(kept.tolist())
            regions.append(Region(units.message, units.layout.kind, cuts, held, share, _reasons(units, picked, kept)))
            shortened[units.message] = markers.around(units, kept)
    return View(shortened, regions=tuple(regions))


def _without_stray_blanks(units: Units, kept: Mask) -> Mask:
    """A blank line between two gaps shows nothing, and costs a second marker."""
    kept = kept.copy()
    for begin, end in spans_of(kept):
        is_inner = begin > 0 and end < len(kept) and not units.fixed[begin:end].any()
        kept[begin:end] = not (is_inner and units.layout.text[units.cuts[begin] : units.cuts[end]].isspace())
    return kept


def cap_for(scene: Scene, group: Sequence[Units]) -> int:
    """The keep ratio's worth of their optional tokens."""
    optional = sum(units.optional_tokens for units in group)
    ratio = keep_ratio(scene.settings, optional)
    if not any((units.priorities == Priority.SPARE).any() for units in group):
        return math.floor(ratio * optional)
    cap = math.floor(adapted_ratio(scene, ratio, [units.message for units in group]) * optional)
    return min(optional, math.floor(VAGUE_WIDENING * cap)) if scene.is_vague else cap


def ceiling_for(scene: Scene, group: Sequence[Units]) -> int:
    """Under a ratio that the user set. What the probe pins is a guess, so the ratio pays for it."""
    cap = cap_for(scene, group)
    if not (scene.settings.safeguards and scene.is_scored):
        return cap
    guessed = (scene.pinned & ~scene.task.pinned).astype(np.float64)
    tokens = sum(mass_by_unit(scene.prompt, guessed, units.message, units.cuts)[0].sum() for units in group)
    return max(0, cap - math.ceil(tokens * (1 - keep_ratio(scene.settings, len(scene.raw)))))


def adapted_ratio(scene: Scene, ratio: float, messages: Sequence[int]) -> float:
    """For a user's question about those messages. An agent can ask again for what a tool result lacks."""
    settings = scene.settings
    if settings.ratio_is_explicit or scene.chat.messages[-1].role != "user":
        return ratio
    if settings.adaptive_budget and scene.is_broad:
        return 1
    may_have_evidence = (
        settings.safeguards and settings.uses_unified_view and "adaptive_budget" not in settings.user_set
    )
    if may_have_evidence and scene.scores.is_confident is not None:
        confidence = scene.judgement.confidence - np.interp(scene.scores.needed_part, *_IF_UNCLEAR)
        doubt = float(np.interp(confidence, *_DOUBTED))
        return min(1, max(ratio * max(scene.scores.needed_part, doubt), scene.scores.wanted_share))
    if not settings.adaptive_budget:
        return ratio
    return widened(ratio, scene.unpinned_mass(messages))


class _Budget:
    """Over the units of a group, with a fixed one of no tokens after each message, since no gap spans two."""

    def __init__(self, scene: Scene, group: Sequence[Units], markers: Markers) -> None:
        self._scene, self._group = scene, group
        self._fixed: Mask = np.concatenate([np.append(units.fixed, True) for units in group])
        self._costs: Positions = np.concatenate([np.append(units.tokens * ~units.fixed, 0) for units in group])
        self._priorities: Positions = np.concatenate([np.append(units.priorities, 0) for units in group])
        self._notes, self._gap = markers.note_tokens(group), markers.gap_tokens(group)

    def spend(self, ceiling: int | None) -> list[Mask]:
        """Per message, the units that are kept."""
        needed = self._fixed | (self._priorities > Priority.SPARE)
        unwanted = ~self._fixed & (self._priorities == Priority.UNWANTED)
        by_kind = np.isin(self._priorities, _BY_KIND)
        scored = int(self._costs[~unwanted & ~by_kind].sum())
        share = cap_for(self._scene, self._group) * scored // max(1, int(self._costs.sum()))
        # What is kept for its kind splits gaps, and the further markers come on top as it does.
        settled = self._fixed | unwanted
        share += self._gap * max(0, count_gaps(settled | by_kind) - count_gaps(settled))
        budget = max(self._price(needed), share + self._price(~unwanted) - self._notes - scored)
        if (
            self._scene.settings.safeguards
            and (~needed & ~unwanted).any()
            and not self._scene.settings.ratio_is_explicit
        ):
            # The closure of a wrong guess must leave room for the next guesses.
            budget = max(budget, self._price(needed) + int(_GUESSES * self._scene.scores.wanted_share * scored))
        if ceiling is not None:
            budget = max(self._price(self._fixed), min(budget, ceiling))

        is_short = self._scene.settings.ratio_is_explicit or self._price(needed) > budget
        kept = self._fixed if is_short else needed
        for priority in reversed(list(Priority)[1:]):
            if priority == Priority.DEPENDED_ON and self._price(needed) > budget and self._asks_about_a_topic():
                kept = self._with_topic(kept, budget)
            elif priority == Priority.DEPENDED_ON and (~kept & (self._priorities == priority)).any():
                kept = self._with_likely(kept, budget)
            if (tier := ~kept & (self._priorities == priority)).any():
                is_whole = priority > Priority.SPARE and self._price(kept | tier) <= budget
                kept = kept | tier if is_whole else self._best(kept, tier, budget, priority)
        ends = np.cumsum([len(units.tokens) + 1 for units in self._group])
        return [part[:-1] for part in np.split(kept, ends[:-1])]

    def _asks_about_a_topic(self) -> bool:
        """As "What was said about the budget?" does of a transcript, whose units are too short to pay for markers."""
        scene = self._scene
        if not scene.settings.safeguards or scene.judgement.need != "everything" or not scene.is_scored:
            return False
        parts = [part for units in self._group for part in scene.parts.get(units.message, ())]
        is_prose = 2 * sum(it.span.size for it in parts if it.kind == "prose") > sum(it.span.size for it in parts)
        is_fine = np.median(self._costs[~self._fixed]) <= _FINE_TOKENS
        return is_prose and bool(is_fine) and not scene.is_sampled and scene.scores.nearness is not None

    def _with_topic(self, kept: Mask, budget: int) -> Mask:
        options = ~kept & np.isin(self._priorities, (Priority.WHOLE, Priority.DEPENDED_ON))
        kept = self._best(kept, options, max(self._price(kept), int(_FOR_PASSAGES * budget)), Priority.WHOLE)
        assert self._scene.scores.nearness is not None
        nearness = self._per_unit(self._scene.scores.nearness.astype(np.float64))
        return self._best(kept, options, budget, Priority.WHOLE, by_topic(self._costs, self._ranks, nearness, budget))

    def _with_likely(self, kept: Mask, budget: int) -> Mask:
        """Under a ceiling, text that may be evidence itself goes before that which the evidence depends on."""
        if self._scene.is_sampled:
            return kept
        options = ~kept & np.isin(self._priorities, (Priority.SPARE, Priority.WHOLE, Priority.DEPENDED_ON))
        likely = options & (
            self._ranks > _LIKELY * np.median(np.repeat(self._ranks[options], 1 + self._costs[options]))
        )
        return self._best(kept, likely, budget, Priority.SPARE)

    def _price(self, kept: Mask) -> int:
        return self._notes + int(self._costs[kept].sum()) + self._gap * count_gaps(kept)

    def _best(self, kept: Mask, tier: Mask, budget: int, priority: Priority, ranks: Mass | None = None) -> Mask:
        settings = self._scene.settings
        settings = settings if priority == Priority.SPARE else replace(settings, mode="budget_only")
        costs = np.where(kept | tier, self._costs, _UNAFFORDABLE)
        ranks = self._ranks if ranks is None else ranks
        return walk(costs, ranks * tier, kept, budget - self._notes, settings, True, self._gap)[0]

    @lazy
    def _ranks(self) -> Mass:
        scene = self._scene
        if scene.is_sampled:
            return evenly(len(self._costs))
        if (
            not (scene.settings.safeguards and scene.settings.ratio_is_explicit)
            or scene.scores.wanted_share >= _GUESSING
        ):
            return self._per_unit(scene.mass)
        # Nothing mends a passage under a ceiling, so a few whole ones are a better buy than many single sentences.
        cuts = scene.segmenter.cuts(scene.pinned)
        return self._per_unit(np.repeat(np.add.reduceat(scene.mass, cuts[:-1]) / np.diff(cuts), np.diff(cuts)))

    def _per_unit(self, per_token: Mass) -> Mass:
        """The mean."""
        weighed = (mass_by_unit(self._scene.prompt, per_token, units.message, units.cuts) for units in self._group)
        return np.concatenate([np.append(total / np.maximum(lengths, 1), 0) for total, lengths in weighed])


def _reasons(units: Units, picked: Mask, kept: Mask) -> tuple[str, ...]:
    def reason(owner: int, is_fixed: bool, is_picked: bool, is_kept: bool) -> str:
        stretch = units.stretches[owner]
        if is_picked and not is_kept:
            return "blank"
        if is_fixed and stretch.priority != Priority.PINNED:
            return "pinned"
        if stretch.priority == Priority.SPARE:
            return "high score" if is_kept else "low score"
        return stretch.reason if is_kept or stretch.priority == Priority.UNWANTED else "over the ceiling"

    return tuple(map(reason, units.owners.tolist(), units.fixed.tolist(), picked.tolist(), kept.tolist()))
