"""The priority that text has by its kind, given what the request needs."""

from collections.abc import Sequence
from itertools import groupby
from threading import Lock

from pflash.compression.judging.judgement import Need
from pflash.compression.material import Origin, Part, parts
from pflash.compression.material.asides import likely_typed
from pflash.compression.views.apart import MUCH_BYTES, SURVEYOR, apart, read_ahead
from pflash.compression.views.asked_for import pointers
from pflash.compression.views.priorities import Priority, Stretch
from pflash.compression.views.scene import Scene
from pflash.prompt.prompt import Span

LITTLE_BYTES = 2048  # of prose beside other material; less is not worth the drafter's pass
_OPENING_BYTES = 1 << 13
_HEAD_LINES, _HEAD_BYTES = 2, 1024  # of a table


def by_kind(scene: Scene, message: int) -> list[Stretch]:
    text, judgement = scene.chat.messages[message].data, scene.judgement
    if not scene.settings.safeguards:
        priority = Priority.WHOLE if scene.is_broad else Priority.SPARE
        return [Stretch(Span(0, len(text)), priority, judgement.reason)]
    if message not in scene.parts:
        scene.models.cancellation.check()
        scene.parts[message] = _parts(scene, message, _need_of_material(scene))
    return list(map(_stretch, scene.parts[message]))


def under_a_ceiling(scene: Scene, message: int) -> list[Stretch]:
    """Whatever is needed, a log's repetition goes before its rare lines, and a table's rows before its head."""
    found, layout = scene.parts[message], scene.layout(message)
    stretches = list(map(_stretch, found))
    if _need_of_material(scene) == "everything" and any(part.kind == "log" for part in found):
        folded = map(_stretch, _parts(scene, message, "work"))
        stretches = [it._replace(priority=max(it.priority, Priority.REPEATED)) for it in folded]
    guesses = [it for it in stretches if it.reason == "own_words"]
    like_prose = Priority.SPARE if _need_of_material(scene) == "passages" else Priority.WHOLE
    stretches = [it._replace(priority=like_prose) if it.reason == "own_words" else it for it in stretches]
    stretches += [it._replace(span=span) for it in guesses for span in likely_typed(layout.text, it.span)]
    for kind, run in groupby(found, lambda part: part.kind):
        if kind == "records":
            begin = next(run).span.begin
            rows = layout.line_starts[layout.lines_of(Span(begin, begin + 1))[0] + _HEAD_LINES :]
            end = min(begin + _HEAD_BYTES, int(rows[0]) if len(rows) else len(layout.text))
            stretches.append(Stretch(Span(begin, layout.safe_cut(end)), Priority.EVIDENCE, "table header"))
    return stretches


def start_early(scene: Scene, messages: Sequence[int]) -> None:
    """Much text that opens with prose to score needs the drafter whatever follows, so it is surveyed meanwhile."""
    sizes = {message: len(scene.chat.messages[message].data) for message in messages if message not in scene.parts}
    if sum(sizes.values()) < MUCH_BYTES or not scene.settings.safeguards or scene.judgement.need != "passages":
        return
    layout = scene.layout(largest := max(sizes, key=sizes.__getitem__))
    opening = layout.text[: layout.safe_cut(_OPENING_BYTES)]
    found = [] if layout.escaped else parts(opening, scene.judgement.request, "passages", _origin(scene, largest))
    if 2 * sum(part.span.size for part in found if part.fate == "scored") <= max(len(opening), 2 * LITTLE_BYTES):
        return

    one_at_a_time = Lock()

    def survey() -> None:
        with one_at_a_time:
            read_ahead(scene, messages)
            for message in messages:
                by_kind(scene, message)
            pointers(scene, messages, scene.judgement.request)

    scene.score_now(survey)
    survey()  # waits for the one under way


def _parts(scene: Scene, message: int, need: Need) -> list[Part]:
    text = scene.chat.messages[message].data
    return apart(scene, [message], parts, text, scene.judgement.request, need, _origin(scene, message), side=SURVEYOR)


def _origin(scene: Scene, message: int) -> Origin:
    return Origin.of(scene.chat, message, scene.tools.answered.get(message))


def _need_of_material(scene: Scene) -> Need:
    return "everything" if scene.judgement.need == "nothing" else scene.judgement.need


def _stretch(part: Part) -> Stretch:
    return Stretch(part.span, _priority(part), part.reason, part.marker or "")


def _priority(part: Part) -> Priority:
    if part.fate == "needed" and part.reason == "own_words":  # a guess, which must not push the evidence out
        return Priority.URGENT
    if part.fate == "needed":
        return (Priority.WHOLE, Priority.URGENT, Priority.INSTRUCTION)[part.urgency]
    return Priority.SPARE if part.fate == "scored" else Priority.UNWANTED
