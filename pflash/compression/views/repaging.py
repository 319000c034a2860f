"""Makes a conversation fit the context by giving up ever more of it. Text that is left out can still be recalled."""

from collections.abc import Collection, Iterator

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.admission import cap_for, is_fresh_read, refusal
from pflash.compression.views.old_steps import old_messages, trims
from pflash.compression.views.paging import Ranking, evenly, overhead, page
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.thinning import barest, thinned
from pflash.compression.views.units import Units
from pflash.compression.views.view import View
from pflash.compression.views.whole_prompt import Selection, select
from pflash.prompt.pins import droppable_messages, pinned_tokens
from pflash.prompt.prompt import MessageSpan

_FILL = 0.75  # of the spare room, so that the next turns can be appended


def trimmed(scene: Scene, view: View) -> Served | None:
    """The view without old reasoning and long arguments, if that leaves room to answer."""
    barer = view.plus(trims(scene, old_messages(scene)))
    return served if barer != view and scene.has_room(served := scene.serve(barer)) else None


def repage_gently(scene: Scene, rank: Ranking, wanted_whole: set[int]) -> Served | None:
    """For a view that still fits but leaves little room to answer."""
    served = _paged(scene, trims(scene, old_messages(scene)), rank, _spared(scene, wanted_whole))
    return served if scene.has_room(served) else None


def repage(scene: Scene, rank: Ranking, wanted_whole: set[int]) -> Served:
    """Gives up, in turn: the newest results and `wanted_whole`; notes and markers; old exchanges; an agent's task."""
    spared, cramped = _spared(scene, wanted_whole), None
    has_read = bool(wanted_whole) or any(is_fresh_read(scene, message) for message in spared)
    for base, is_last in _bases(scene, spared, rank is evenly):
        for whole in dict.fromkeys([spared, scene.task_messages, *[frozenset()] * is_last]):
            served = _paged(scene, base, rank, whole)
            if scene.has_room(served) or (has_read and whole == spared and scene.fits(served)):
                return served
            cramped = cramped or (served if scene.fits(served) else None)
        if selection := _squeezed(scene, base, scene.droppable, _FILL):
            return selection.served
    return cramped or _last_resort(scene, base).served


def squeeze(scene: Scene) -> Selection:
    """A whole-prompt selection that fits."""
    for base, _ in _bases(scene, scene.task_messages, evenly=False):
        if selection := _squeezed(scene, base, scene.droppable, _FILL):
            return selection
    return _last_resort(scene, base)


def _spared(scene: Scene, wanted_whole: set[int]) -> frozenset[int]:
    newest = [span for span in scene.droppable if span.message in scene.trailing_run]
    small = {span.message for span in newest if Units.of(scene, span).optional_tokens < scene.threshold}
    reads = {span.message for span in scene.droppable if is_fresh_read(scene, span.message)}
    return scene.task_messages | wanted_whole | small | reads


def _bases(scene: Scene, spared: Collection[int], evenly: bool) -> Iterator[tuple[View, bool]]:
    """What is left out besides the text that selection drops, ever more of it, each with whether it is the last."""
    base, everything = trims(scene, old_messages(scene)), trims(scene, range(scene.last))
    yield base, False
    latest_step = len(scene.serve(base).prompt) - len(scene.serve(everything).prompt) if everything != base else 0
    if 4 * latest_step > scene.room.context:
        yield (base := everything), False
    if (fewer := thinned(scene, base, spared, evenly)).removed:
        yield fewer, False
    bare = barest(scene, everything)
    is_cramped = _pinned_count(scene, bare, scene.droppable) > scene.room.comfortable_prompt_tokens
    if is_cramped and (narrow := barest(scene, everything, in_steps=True)).removed != bare.removed:
        yield thinned(scene, everything, spared, evenly, in_steps=True), False
        bare = narrow
    yield bare, True


def _paged(scene: Scene, base: View, rank: Ranking, whole: Collection[int]) -> Served:
    spans = [span for span in scene.droppable if span.message not in base.removed and span.message not in whole]
    group = [Units.of(scene, span) for span in spans if not refusal(scene, span)]
    group = [units for units in group if units.optional_tokens > 2 * overhead(scene, [units])]
    unpaged = scene.serve(base)
    fixed = len(unpaged.prompt) - sum(units.optional_tokens for units in group)
    if not group or not scene.room.fits(fixed + (least := overhead(scene, group))):
        return unpaged
    cap = int(_FILL * (scene.room.comfortable_prompt_tokens - fixed))
    if rank is not evenly:
        cap = min(cap, cap_for(scene, group))
    stale = {units.message for units in group if scene.tools.is_stale(units.message)}
    return scene.serve(base.plus(page(scene, group, max(cap, least), rank, emptied=stale)))


def _squeezed(scene: Scene, base: View, spans: list[MessageSpan], fill: float | None) -> Selection | None:
    """Without notes. With `fill`, the task stays whole and the pins may take only that share of the room."""
    whole, limit = scene.task_messages if fill else (), scene.room.comfortable_prompt_tokens
    spans = [span for span in spans if span.message not in base.removed and span.message not in whole]
    pinned = _pinned_count(scene, base, spans)
    if not scene.room.fits(pinned) or (fill and pinned > fill * limit):
        return None
    selection = select(scene, spans, keep_ratio(scene.settings, len(scene.raw)), limit=limit, base=base)
    return selection if scene.fits(selection.served) else None


def _last_resort(scene: Scene, base: View) -> Selection:
    for spans in (scene.droppable, droppable_messages(scene.prompt, scene.settings, last_resort=True)):
        if selection := _squeezed(scene, base, spans, None):
            return selection
    pinned = _pinned_count(scene, base, spans)
    detail = f"Compression cannot drop {pinned} of them (system text, tools and role markers), nor the question. "
    raise scene.room.overflow(len(scene.raw), detail)


def _pinned_count(scene: Scene, base: View, spans: list[MessageSpan]) -> int:
    prompt, droppable = scene.serve(base).prompt, {span.message for span in spans}
    return int(pinned_tokens(prompt, (span for span in prompt.rendering.spans if span.message in droppable)).sum())
