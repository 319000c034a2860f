"""Decides which new messages the unified view pages, and says why the others are served whole."""

import math
from dataclasses import dataclass, field

from pflash.compression.selection.budget import VAGUE_WIDENING, keep_ratio
from pflash.compression.views.broad import adapted_ratio
from pflash.compression.views.paging import overhead
from pflash.compression.views.rereads import is_reread
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.units import Units
from pflash.prompt.prompt import Turn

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
class Admission:
    verdicts: list[Verdict] = field(default_factory=list)
    groups: list[tuple[list[Units], int]] = field(default_factory=list)  # messages, and the cap that they share


def admit(scene: Scene, continued: Served, since: int) -> Admission:
    """`continued` is the earlier view with the new messages, those from `since` on, whole."""
    admission, least = Admission(), min(scene.threshold, _MID_SIZED_TOKENS)
    new = [turn for turn in scene.droppable if turn.message >= since]
    cached = scene.models.restorable(continued.prompt.tokens) if new else 0
    trailing = scene.trailing_run()
    mid_sized: list[tuple[Turn, Verdict, int]] = []
    for turn in new:
        uncached = scene.droppable_tokens(continued.prompt, turn, cached)
        verdict = Verdict(turn.message, turn.role, "small", scene.droppable_tokens(continued.prompt, turn))
        admission.verdicts.append(verdict)
        if reason := refusal(scene, turn) or ("fresh_read" if is_fresh_read(scene, turn.message) else None):
            verdict.decision = reason
        elif uncached < least:
            verdict.decision = "cached" if verdict.droppable >= least else "small"
        elif turn.role == "assistant" and turn.message == trailing.start - 1:
            verdict.decision = "latest_reply"
        elif turn.role == "tool" and is_reread(scene, continued.view.regions, turn.message):
            verdict.decision = "reread"
        elif uncached >= scene.threshold:
            _add_group(scene, admission, [(turn, verdict, uncached)])
        else:
            mid_sized.append((turn, verdict, uncached))
    if sum(uncached for *_, uncached in mid_sized) >= scene.threshold:
        _add_group(scene, admission, mid_sized)
    return admission


def refusal(scene: Scene, turn: Turn) -> str | None:
    if turn.role != "tool":
        return None
    if (call := scene.tools.answered.get(turn.message)) is None:
        return "unpaired"
    return None if {"*", call.name} & set(scene.settings.region_tools) else "unlisted"


def is_fresh_read(scene: Scene, message: int) -> bool:
    """An agent that rewrites a file of which it saw a third destroys the rest."""
    call = scene.tools.answered.get(message)
    if not (call and call.reads):
        return False
    return scene.tools.can_write and all(later.role != "assistant" for later in scene.chat.messages[message:])


def cap_for(scene: Scene, group: list[Units]) -> int:
    optional = sum(units.optional_tokens for units in group)
    ratio = adapted_ratio(scene, keep_ratio(scene.settings, optional), (units.message for units in group))
    cap = math.floor(ratio * optional)
    return min(optional, math.floor(VAGUE_WIDENING * cap)) if scene.is_vague else cap


def _add_group(scene: Scene, admission: Admission, members: list[tuple[Turn, Verdict, int]]) -> None:
    group = []
    for turn, verdict, _ in members:
        units = Units.of(scene, turn)
        verdict.cap, verdict.units = cap_for(scene, [units]), len(units.tokens)
        verdict.decision = _obstacle(scene, units, verdict.cap, is_alone=len(members) == 1) or "region"
        if verdict.decision == "region":
            group.append(units)
    if group:
        admission.groups.append((group, max(cap_for(scene, group), overhead(scene, group))))


def _obstacle(scene: Scene, units: Units, cap: int, is_alone: bool) -> str | None:
    if not units.optional_tokens:
        return "all_pinned"
    if cap >= units.optional_tokens:
        return "nothing_dropped"
    return (
        "cap_below_overhead" if (cap if is_alone else units.optional_tokens // 2) < overhead(scene, [units]) else None
    )
