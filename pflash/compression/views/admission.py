"""Decides which new messages the unified view pages, and says why the others are served whole."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from pflash.compression.selection.budget import VAGUE_WIDENING, keep_ratio, widened
from pflash.compression.views.old_steps import uncached_trims
from pflash.compression.views.paging import overhead
from pflash.compression.views.rereads import Rereads
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.units import Units
from pflash.compression.views.view import View
from pflash.prompt.pins import droppable_spans
from pflash.prompt.prompt import MessageSpan

_MID_SIZED_TOKENS = 512


@dataclass
class Verdict:
    message: int
    kind: str
    decision: str
    droppable: int
    cap: int = 0
    units: int = 0
    kept_units: int = 0


@dataclass
class Intake:
    verdicts: list[Verdict] = field(default_factory=list)
    groups: list[tuple[list[Units], int]] = field(default_factory=list)  # messages, and the cap that they share
    trims: View = field(default_factory=View)


def admit(scene: Scene, continued: Served, since: int) -> Intake:
    """`continued` is the earlier view with the new messages, those from `since` on, whole."""
    intake, least = Intake(), min(scene.threshold, _MID_SIZED_TOKENS)
    new = [span for span in scene.droppable if span.message >= since]
    cached = scene.models.restorable(continued.prompt.tokens) if new or scene.latest_reply >= since else 0
    rereads = Rereads(scene, continued.view.regions)
    mid_sized: list[tuple[MessageSpan, Verdict, int]] = []
    for span in new:
        uncached = scene.droppable_tokens(continued.prompt, span, cached)
        verdict = Verdict(span.message, span.role, "small", scene.droppable_tokens(continued.prompt, span))
        intake.verdicts.append(verdict)
        if reason := refusal(scene, span) or ("fresh_read" if is_fresh_read(scene, span.message) else None):
            verdict.decision = reason
        elif uncached < least:
            verdict.decision = "cached" if verdict.droppable >= least else "small"
        elif span.message in scene.task_messages:
            verdict.decision = "task"
        elif span.role == "assistant" and span.message == scene.trailing_run.start - 1:
            verdict.decision = "latest_reply"
        elif span.role == "tool" and span.message in rereads:
            verdict.decision = "reread"
        elif uncached >= scene.threshold:
            _add_group(scene, intake, [(span, verdict, uncached)])
        else:
            mid_sized.append((span, verdict, uncached))
    short_of_threshold = scene.threshold - sum(uncached for *_, uncached in mid_sized)
    if short_of_threshold <= 0:
        _add_group(scene, intake, mid_sized)
    intake.trims = uncached_trims(scene, continued, since, cached, 0 if intake.groups else short_of_threshold)
    return intake


def refusal(scene: Scene, span: MessageSpan) -> str | None:
    if span.role != "tool":
        return None
    if (call := scene.tools.answered.get(span.message)) is None:
        return "unpaired"
    return None if {"*", call.name} & set(scene.settings.region_tools) else "unlisted"


def is_fresh_read(scene: Scene, message: int) -> bool:
    """An agent that rewrites a file of which it saw a third destroys the rest."""
    call = scene.tools.answered.get(message)
    return bool(message > scene.latest_reply and call and call.reads and scene.tools.can_write)


def adapted_ratio(scene: Scene, ratio: float, messages: Iterable[int]) -> float:
    """For a user's question about those messages. An agent can ask again for what a tool result lacks."""
    settings, message_spans = scene.settings, scene.prompt.spans
    if not settings.adaptive_budget or settings.ratio_is_explicit or scene.chat.messages[-1].role != "user":
        return ratio
    if scene.is_broad:
        return 1
    spans = [slice(*span) for message in messages for span in droppable_spans(scene.prompt, message_spans[message])]
    return widened(ratio, np.concatenate([np.zeros(0), *(scene.mass[span][~scene.pinned[span]] for span in spans)]))


def cap_for(scene: Scene, group: list[Units]) -> int:
    optional = sum(units.optional_tokens for units in group)
    ratio = adapted_ratio(scene, keep_ratio(scene.settings, optional), (units.message for units in group))
    cap = math.floor(ratio * optional)
    return min(optional, math.floor(VAGUE_WIDENING * cap)) if scene.is_vague else cap


def _add_group(scene: Scene, intake: Intake, members: list[tuple[MessageSpan, Verdict, int]]) -> None:
    group = []
    for span, verdict, _ in members:
        units = Units.of(scene, span)
        verdict.cap, verdict.units = cap_for(scene, [units]), len(units.tokens)
        verdict.decision = _obstacle(scene, units, verdict.cap, is_alone=len(members) == 1) or "region"
        if verdict.decision == "region":
            group.append(units)
    if group:
        intake.groups.append((group, max(cap_for(scene, group), overhead(scene, group))))


def _obstacle(scene: Scene, units: Units, cap: int, is_alone: bool) -> str | None:
    if not units.optional_tokens:
        return "all_pinned"
    if cap >= units.optional_tokens:
        return "nothing_dropped"
    return (
        "cap_below_overhead" if (cap if is_alone else units.optional_tokens // 2) < overhead(scene, [units]) else None
    )
