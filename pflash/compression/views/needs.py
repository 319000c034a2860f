"""What a request needs of some messages: the judge's need, the rules of each kind, the evidence and its closure.

Text is left out only on evidence that the request can do without it. A first question and a follow-up both ask here.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pflash.compression.selection.budget import widened
from pflash.compression.views.apart import read_ahead
from pflash.compression.views.asked_for import asked_for, is_a_place, names_a_place, pointers, request_lines
from pflash.compression.views.kinds import LITTLE_BYTES, by_kind, start_early, under_a_ceiling
from pflash.compression.views.priorities import Priority, Stretch
from pflash.compression.views.scene import Scene
from pflash.prompt.prompt import Span

_LITTLE_SHARE = 0.1  # like LITTLE_BYTES
_LONE_WORD = re.compile(r"\s*(?!really|pardon)([\w-]{6,})\s*[?？]+\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Needs:
    """By message. Stretches cover it, and where they overlap the highest priority holds."""

    stretches: dict[int, list[Stretch]]
    is_scored: bool

    def can_spare(self, message: int) -> bool:
        return any(stretch.priority < Priority.WHOLE for stretch in self.stretches[message])

    def main_reason(self, message: int) -> str:
        return max(self.stretches[message], key=lambda stretch: stretch.span.size).reason


def needs(scene: Scene, messages: Sequence[int], share: float = 1, is_follow_up: bool = False) -> Needs:
    """A ceiling leaves room for `share` of the messages. Only text that must be ranked calls for the drafter."""
    start_early(scene, messages := sorted(messages))
    found = {message: by_kind(scene, message) for message in messages}
    sizes = [0] * len(Priority)
    for stretch in (stretch for stretches in found.values() for stretch in stretches):
        sizes[stretch.priority] += stretch.span.size
    is_cramped = share < 1 and sum(sizes) - sizes[Priority.UNWANTED] > share * sum(sizes)
    has_prose = sizes[Priority.SPARE] > min(LITTLE_BYTES, _LITTLE_SHARE * sum(sizes))
    is_scored = has_prose or (is_cramped and (scene.settings.safeguards or not scene.is_broad))
    if not scene.settings.safeguards:
        return Needs(found, is_scored)

    if is_scored:
        read_ahead(scene, messages)
    if is_cramped:
        found = {message: under_a_ceiling(scene, message) for message in messages}
    is_sure = is_scored and _is_confident(scene, found)
    is_placed = is_follow_up and has_prose and names_a_place(scene, messages)
    if not (is_sure or is_placed):
        reason = "no passage stands out" if is_scored else "too little prose to score"
        found = {message: [_unless_spare(it, reason) for it in stretches] for message, stretches in found.items()}
    if is_sure or is_placed or is_cramped or sizes[Priority.UNWANTED]:
        wanted = asked_for(scene, messages, scene.evidence if is_sure else [], is_sure or is_placed)
        if is_cramped and is_sure:
            wanted = [(message, _after_the_evidence(stretch)) for message, stretch in wanted]
        for message, stretch in [*wanted, *request_lines(scene, messages)]:
            found[message].append(stretch._replace(span=scene.layout(message).rounded(stretch.span)))
    return Needs(found, is_scored and not is_placed)


def named_outright(scene: Scene, messages: Sequence[int]) -> Needs:
    """Only the places and the quotations that the request names, which count even in small talk. A lone word
    that is asked, such as "Stopcock?", counts as quoted."""
    request = f'"{word[1]}"' if (word := _LONE_WORD.fullmatch(scene.judgement.request)) else scene.judgement.request
    found = {it: [Stretch(Span(0, len(scene.chat.messages[it].data)), Priority.UNWANTED, "")] for it in messages}
    for message, stretch in pointers(scene, sorted(messages), request):
        if is_a_place(stretch) or stretch.reason == "quoted":
            found[message].append(stretch)
    return Needs(found, False)


def _after_the_evidence(stretch: Stretch) -> Stretch:
    """A ceiling is not spent first on a heading or a name that the request's words may match by chance."""
    is_guess = stretch.priority == Priority.POINTED_AT and not is_a_place(stretch)
    return stretch._replace(priority=Priority.URGENT) if is_guess else stretch


def _unless_spare(stretch: Stretch, reason: str) -> Stretch:
    return Stretch(stretch.span, Priority.WHOLE, reason) if stretch.priority == Priority.SPARE else stretch


def _is_confident(scene: Scene, messages: Iterable[int]) -> bool:
    """A scorer that cannot tell is believed unless its scores are spread evenly."""
    if scene.scores.is_confident is not None:
        return scene.scores.is_confident
    return widened(0, scene.unpinned_mass(messages)) < 1
