"""Decides which new messages the unified view pages, and says why the others are served whole."""

from dataclasses import dataclass, field

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.markers import Markers
from pflash.compression.views.needs import Needs, needs
from pflash.compression.views.old_steps import uncached_trims
from pflash.compression.views.paging import cap_for, ceiling_for, page
from pflash.compression.views.priorities import Priority
from pflash.compression.views.rereads import Rereads
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.units import Units
from pflash.compression.views.view import View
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
    reason: str | None = None  # why the request needs all of it


Members = list[tuple[MessageSpan, Verdict]]


@dataclass
class Intake:
    verdicts: list[Verdict] = field(default_factory=list)
    view: View = field(default_factory=View)  # of the new messages
    was_judged: bool = False  # a message was long enough to be paged


def admit(scene: Scene, continued: Served, since: int) -> Intake:
    """`continued` is the earlier view with the new messages, those from `since` on, whole."""
    stands_alone = scene.settings.stands_alone  # then no later turn can ask for more, and all share one budget
    intake, least = Intake(), 1 if stands_alone else min(scene.threshold, _MID_SIZED_TOKENS)
    new = [span for span in scene.droppable if span.message >= since]
    cached = scene.models.restorable(continued.prompt.tokens) if new or scene.latest_reply >= since else 0
    rereads = Rereads(scene, continued.view.regions)
    groups: list[Members] = []
    mid_sized: Members = []
    short_of_threshold = scene.threshold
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
        elif span.role == "assistant" and span.message == scene.trailing_run.start - 1 and not stands_alone:
            verdict.decision = "latest_reply"
        elif span.role == "tool" and span.message in rereads:
            verdict.decision = "reread"
        elif uncached >= scene.threshold and not stands_alone:
            groups.append([(span, verdict)])
        else:
            mid_sized.append((span, verdict))
            short_of_threshold -= uncached
    groups += [mid_sized] * (short_of_threshold <= 0)

    if groups:
        found = _needs(scene, [member for group in groups for member in group])
        intake.view, intake.was_judged = View().plus(*(_paged(scene, group, found) for group in groups)), True
    if not stands_alone:
        least_saving = 0 if intake.view.regions else short_of_threshold
        intake.view = intake.view.plus(uncached_trims(scene, continued, since, cached, least_saving))
    whole = {it.message: it.reason or it.decision for it in intake.verdicts if it.decision != "region"}
    intake.view = intake.view.plus(View(whole_because=whole))
    return intake


def refusal(scene: Scene, span: MessageSpan) -> str | None:
    if span.role != "tool":
        return None
    if (call := scene.tools.answered.get(span.message)) is None:
        return None if scene.settings.stands_alone else "unpaired"
    return None if {"*", call.name} & set(scene.settings.region_tools) else "unlisted"


def is_fresh_read(scene: Scene, message: int) -> bool:
    """An agent that rewrites a file of which it saw a third destroys the rest."""
    call = scene.tools.answered.get(message)
    return bool(message > scene.latest_reply and call and call.reads and scene.tools.can_write)


def _needs(scene: Scene, members: Members) -> Needs:
    tokens = sum(verdict.droppable for _, verdict in members)
    share = keep_ratio(scene.settings, tokens) if scene.settings.ratio_is_explicit else 1
    return needs(scene, [span.message for span, _ in members], share)


def _paged(scene: Scene, members: Members, found: Needs) -> View:
    markers, group, has_ceiling = Markers(scene), [], scene.settings.ratio_is_explicit
    for span, verdict in members:
        if not has_ceiling and not found.can_spare(span.message):
            verdict.decision, verdict.reason = "needed", found.main_reason(span.message)
            continue
        units = Units.of(scene, span, found, markers.has_notes)
        verdict.cap, verdict.units = cap_for(scene, [units]), len(units.tokens)
        verdict.decision = _obstacle(units, markers, verdict.cap, is_alone=len(members) == 1) or "region"
        group += [units] * (verdict.decision == "region")
    view = page(scene, group, markers, ceiling_for(scene, group) if has_ceiling else None) if group else View()

    kept = {region.message: sum(region.held) for region in view.regions}
    for _, verdict in members:
        verdict.kept_units = kept.get(verdict.message, verdict.units)
        if verdict.decision == "region" and verdict.message not in kept:
            verdict.decision = "nothing_dropped"
    return view


def _obstacle(units: Units, markers: Markers, cap: int, is_alone: bool) -> str | None:
    settings, overhead = markers.scene.settings, markers.overhead([units])
    folded = int(units.tokens[~units.fixed & (units.priorities == Priority.UNWANTED)].sum())
    if not units.optional_tokens:
        return "all_pinned"
    if cap >= units.optional_tokens and (settings.ratio_is_explicit or not folded):
        return "nothing_dropped"
    room = cap if is_alone and not settings.stands_alone else units.optional_tokens // 2
    return "cap_below_overhead" if max(room, folded) < overhead else None
