"""Takes whole exchanges out of a conversation that is too long even as bare role markers. They can be recalled.

An exchange is an assistant's message and what answers it: its results, or the user's next message. Whichever of them
leave, calls keep their results and the roles still alternate. At need, one call of a very wide step and its result
are an exchange too.
"""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pflash.compression.views.layout import LayoutKind
from pflash.compression.views.needs import Needs
from pflash.compression.views.priorities import Priority, Stretch
from pflash.compression.views.ranks import evenly
from pflash.compression.views.scene import Scene
from pflash.compression.views.units import Units
from pflash.compression.views.view import Region, View, results_of
from pflash.prompt.prompt import Span

_FILL = 2 / 3  # of the spare room. The rest is for paged text, and for the next turns
_PAGED_TOKENS = 256  # what a long message is taken to cost once it is paged
_MANY_CALLS = 16
_STANDS_OUT = 1.25  # times the median score
_USER_PRIORITY = 4  # an agent's user says little, and it is the task
_RECALL_SHARE, _RECALL_TOKENS = 16, 2048  # one question may recall that part of the context, or at most that much


def barest(scene: Scene, base: View, in_steps: bool = False) -> View:
    return _without(scene, base, _optional_exchanges(scene, in_steps))


def thinned(scene: Scene, base: View, spared: Collection[int], in_steps: bool = False) -> View:
    """Keeps the latest exchanges and the best. Room is left for the `spared` messages to be whole, if they can be."""
    exchanges = _optional_exchanges(scene, in_steps)
    if not exchanges:
        return base
    exchanges = _by_priority(scene, exchanges, spared)
    pageable = {span.message: scene.raw.text_tokens(span.content) for span in scene.droppable}

    def cost(kept: int, whole: Collection[int]) -> int:
        removed = frozenset(message for exchange in exchanges[kept:] for message in exchange)
        paged = (size for message, size in pageable.items() if message not in removed and message not in whole)
        return len(scene.serve(replace(base, removed=removed)).prompt) - sum(max(0, n - _PAGED_TOKENS) for n in paged)

    room = scene.room.comfortable_prompt_tokens
    whole = spared if cost(0, spared) <= room else ()
    allowed = _FILL * room + (1 - _FILL) * cost(0, whole)
    kept = bisect_right(range(1, len(exchanges) + 1), allowed, key=lambda count: cost(count, whole))
    return _without(scene, base, exchanges[kept:])


def _optional_exchanges(scene: Scene, in_steps: bool) -> list[range]:
    """The opening stays, as do the latest user message, the last exchange, and whatever the client named."""
    messages, named = scene.chat.messages, [text for text in (scene.chat.query, *scene.chat.required) if text]
    roles = [message.role for message in messages]
    starts = [i for i in range(1, len(roles)) if roles[i] == "assistant" or roles[i] == roles[i - 1] == "user"]
    needed = {index for index, message in enumerate(messages) if any(text in message.text for text in named)}
    needed.update(scene.user_messages[:1], scene.user_messages[-1:])
    exchanges = []
    for start, end in pairwise([*starts, len(roles)]):
        if end < len(roles) and needed.isdisjoint(range(start, end)):
            exchanges.append(range(start, end))
        elif in_steps and len(results := results_of(scene.chat, start)) > _MANY_CALLS:
            exchanges += [range(index, index + 1) for index in results[1:-1] if index not in needed]
    return exchanges


def _by_priority(scene: Scene, exchanges: list[range], spared: Collection[int]) -> list[range]:
    """Each has a place by age, may have one by score and one for its roles, and takes the best of them."""
    places = np.arange(len(exchanges), 0, -1, dtype=np.float64)
    if scene.is_sampled:
        scores, least = evenly(len(places) + 1)[:0:-1], 0.0
    else:
        scores = np.array([max(_best_density(scene, message) for message in exchange) for exchange in exchanges])
        least = _STANDS_OUT * float(np.median(scores))
    best = np.argsort(-scores, kind="stable")[: int((scores > least).sum())]
    places[best] = np.minimum(places[best], np.arange(len(best)) + 1.5)

    roles = [{scene.chat.messages[message].role for message in exchange} for exchange in exchanges]
    spoken = np.flatnonzero(["user" in found for found in roles] if scene.tools.calls else [])
    from_an_end = np.minimum(np.arange(len(spoken)), np.arange(len(spoken))[::-1])
    places[spoken] = np.minimum(places[spoken], from_an_end / _USER_PRIORITY + 1)
    rules = np.flatnonzero([bool(found & {"system", "developer"}) for found in roles])
    places[rules] = np.minimum(places[rules], np.arange(len(rules))[::-1] / _USER_PRIORITY + 1)
    places[[any(message in spared for message in exchange) for exchange in exchanges]] = 0
    return [exchanges[index] for index in np.argsort(places, kind="stable")]


def _best_density(scene: Scene, message: int) -> float:
    if (region := _as_region(scene, message)) is None:
        return 0
    mass, lengths = scene.unit_mass(message, region.cuts)
    return float((mass / np.maximum(lengths, 1)).max())


def _without(scene: Scene, base: View, exchanges: list[range]) -> View:
    removed = sorted(message for exchange in exchanges for message in exchange)
    regions = tuple(filter(None, (_as_region(scene, message) for message in removed)))
    return replace(base, removed=frozenset(removed), regions=regions)


def _as_region(scene: Scene, message: int) -> Region | None:
    """With nothing held but what cannot be quoted: inline reasoning, and the JSON around paged strings."""
    if (span := scene.spans.get(message)) is None:
        return None
    cap, size = min(_RECALL_TOKENS, scene.room.context // _RECALL_SHARE), len(scene.chat.messages[message].data)
    kind: LayoutKind = "plain"
    cuts = np.unique([0, span.message_offset, size])
    held = cuts[:-1] < span.message_offset
    if span.role != "system" and scene.raw.text_tokens(span.content) > _PAGED_TOKENS:
        all_alike = Needs({message: [Stretch(Span(0, size), Priority.SPARE, "")]}, not scene.is_broad)
        units = Units.of(scene, span, all_alike)
        kind, cuts = units.layout.kind, np.union1d(units.cuts, [span.message_offset])
        held = (cuts[:-1] < span.message_offset) | ~units.layout.is_in_body(cuts[:-1])
    return Region(message, kind, tuple(cuts.tolist()), tuple(held.tolist()), cap, ("old exchange",) * len(held))
