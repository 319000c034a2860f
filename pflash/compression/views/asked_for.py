"""The text that a request asks for: what it points at, the evidence, and all that these depend on."""

from collections.abc import Iterator, Sequence

from pflash.compression.closure.dependencies import closure
from pflash.compression.closure.pointers import pointed_at
from pflash.compression.views.apart import apart
from pflash.compression.views.neighbours import neighbours
from pflash.compression.views.priorities import Priority, Stretch
from pflash.compression.views.scene import Scene
from pflash.prompt.prompt import Span

_REQUEST_LINES, _REQUEST_BYTES = 8, 1024  # each
_BRIEF_WORDS, _BRIEF_BYTES = 8, 80
_DIRECT_WORDS = 16  # in a longer request, "after" is seldom about the order of the text
_ANCHORS, _MOST_ANCHORS = 2, 8  # the pieces of evidence, and the pointers, whose neighbours a request may mean


def asked_for(
    scene: Scene, messages: Sequence[int], evidence: list[tuple[int, Span]], is_closed: bool
) -> list[tuple[int, Stretch]]:
    request, wanted = scene.judgement.request, set(messages)
    named = pointers(scene, messages, request)
    found = named + [(message, Stretch(span, Priority.EVIDENCE, "evidence")) for message, span in evidence]
    for message, anchor in (named or found[:_ANCHORS])[:_MOST_ANCHORS]:
        for span, reason, is_asked in neighbours(request, scene.layout(message), anchor.span, bool(named)):
            is_meant = is_asked and named and (is_a_place(anchor) or len(request.split()) <= _DIRECT_WORDS)
            found.append((message, Stretch(span, anchor.priority if is_meant else Priority.DEPENDED_ON, reason)))
    if is_closed:
        seeds = {message: list[Span]() for message in sorted({*messages, *(message for message, _ in found)})}
        for message, stretch in found:  # evidence in another message may still depend on these
            seeds[message].append(stretch.span)
        order = list(seeds)
        further = [*scene.runners_up, *scene.mentions] if evidence else []
        hits = [[span for own, span in further if own == message] for message in order]
        for it in apart(scene, order, closure, [*map(scene.layout, order)], list(seeds.values()), request, hits):
            found.append((order[it.text], Stretch(it.span, Priority.DEPENDED_ON, it.reason)))
    if evidence:
        for spans, reason in ((scene.runners_up, "runner-up"), (scene.mentions, "on the subject")):
            found += [(message, Stretch(span, Priority.DEPENDED_ON, reason)) for message, span in spans]
    return [(message, stretch) for message, stretch in found if message in wanted]


def pointers(scene: Scene, messages: Sequence[int], request: str) -> list[tuple[int, Stretch]]:
    if (key := (tuple(messages), request)) not in scene.pointers:
        sources = [call.compact_arguments if (call := scene.tools.answered.get(it)) else "" for it in messages]
        found = apart(scene, messages, pointed_at, request, [*map(scene.layout, messages)], sources)
        scene.pointers[key] = [(messages[it.text], Stretch(it.span, Priority.POINTED_AT, it.reason)) for it in found]
    return scene.pointers[key].copy()


def is_a_place(pointer: Stretch) -> bool:
    """Lines or a numbered division. Words may match a heading or a name by chance."""
    return pointer.reason.startswith("named ") and pointer.reason != "named heading"


def names_a_place(scene: Scene, messages: Sequence[int]) -> bool:
    """And little else, in the latest words themselves. "Show lines 20-30" shares nothing with them, so scores guess."""
    own = "\n".join(line for line in scene.judgement.request.split("\n") if line in scene.chat.messages[-1].text)
    is_brief = len(own.split()) <= _BRIEF_WORDS and len(own.encode()) <= _BRIEF_BYTES
    return is_brief and any(is_a_place(pointer) for _, pointer in pointers(scene, messages, own))


def request_lines(scene: Scene, messages: Sequence[int]) -> Iterator[tuple[int, Stretch]]:
    """The drafter pins the question only if it reads the prompt."""
    lines = [line.encode() for line in scene.judgement.request.split("\n")[:_REQUEST_LINES]]
    for message in (message for message in messages if scene.chat.messages[message].role == "user"):
        for line in lines:
            if 0 < len(line) <= _REQUEST_BYTES and (begin := scene.chat.messages[message].data.rfind(line)) >= 0:
                yield message, Stretch(Span(begin, begin + len(line)), Priority.PINNED, "the request")
