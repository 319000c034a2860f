"""Makes a conversation fit the context by giving up ever more of it. Text that is left out can still be recalled."""

from collections.abc import Collection, Iterator

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.admission import is_fresh_read, refusal
from pflash.compression.views.markers import Markers
from pflash.compression.views.needs import needs
from pflash.compression.views.old_steps import old_messages, trims
from pflash.compression.views.paging import ceiling_for, page
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.thinning import barest, thinned
from pflash.compression.views.units import Units
from pflash.compression.views.view import View
from pflash.errors import ContextOverflowError
from pflash.prompt.pins import droppable_messages, pinned_tokens
from pflash.prompt.prompt import MessageSpan

FILL = 0.75  # of the spare room, so that the next turns can be appended
_BRIM = 0.98  # notes and markers are counted by estimate


def trimmed(scene: Scene, view: View) -> Served | None:
    """The view without old reasoning and long arguments, if that leaves room to answer."""
    barer = view.plus(trims(scene, old_messages(scene)))
    return served if barer != view and scene.has_room(served := scene.serve(barer)) else None


def repage_gently(scene: Scene, wanted_whole: set[int]) -> Served | None:
    """For a view that still fits but leaves little room to answer."""
    served = _paged(scene, trims(scene, old_messages(scene)), _spared(scene, wanted_whole), FILL)
    return served if scene.has_room(served) else None


def repage(scene: Scene, wanted_whole: set[int], to_the_brim: bool) -> Served:
    """Gives up, in turn: the newest results and `wanted_whole`; notes and line numbers; old exchanges; the task."""
    spared, cramped, fill = _spared(scene, wanted_whole), None, _BRIM if to_the_brim else FILL
    has_read = bool(wanted_whole) or any(is_fresh_read(scene, message) for message in spared)
    for base, is_last in bases(scene, spared):
        for whole in dict.fromkeys([spared, scene.task_messages, *[frozenset()] * is_last]):
            served = _paged(scene, base, whole, fill)
            if scene.has_room(served) or (has_read and whole == spared and scene.fits(served)):
                return served
            cramped = cramped or (served if scene.fits(served) else None)
        spans = [span for span in scene.droppable if span.message not in scene.task_messages]
        if tersely := _squeezed(scene, base, spans, fill, FILL * scene.room.comfortable_prompt_tokens):
            return tersely
    return cramped or _last_resort(scene, base)


def _spared(scene: Scene, wanted_whole: set[int]) -> frozenset[int]:
    newest = [span for span in scene.droppable if span.message in scene.trailing_run]
    small = {span.message for span in newest if scene.droppable_tokens(scene.raw, span) < scene.threshold}
    reads = {span.message for span in scene.droppable if is_fresh_read(scene, span.message)}
    return scene.task_messages | wanted_whole | small | reads


def bases(scene: Scene, spared: Collection[int]) -> Iterator[tuple[View, bool]]:
    """What is left out besides the text that selection drops, ever more of it, each with whether it is the last."""
    base, everything = trims(scene, old_messages(scene)), trims(scene, range(scene.last))
    yield base, False
    latest_step = len(scene.serve(base).prompt) - len(scene.serve(everything).prompt) if everything != base else 0
    if 4 * latest_step > scene.room.context:
        yield (base := everything), False
    if (fewer := thinned(scene, base, spared)).removed:
        yield fewer, False
    bare = barest(scene, everything)
    is_cramped = pinned_count(scene, bare, scene.droppable) > scene.room.comfortable_prompt_tokens
    if is_cramped and (narrow := barest(scene, everything, in_steps=True)).removed != bare.removed:
        yield thinned(scene, everything, spared, in_steps=True), False
        bare = narrow
    yield bare, True


def _paged(scene: Scene, base: View, whole: Collection[int], fill: float) -> Served:
    spans = [span for span in scene.droppable if span.message not in whole and not refusal(scene, span)]
    markers = Markers(scene, to_fit=True)
    group = _units(scene, base, spans, markers)
    group = [units for units in group if units.optional_tokens > 2 * markers.overhead([units])]
    return _fitted(scene, base, group, markers, fill, scene.room.context) or scene.serve(base)


def _squeezed(
    scene: Scene, base: View, spans: list[MessageSpan], fill: float, most_pinned: float, unpins: bool = False
) -> Served | None:
    markers = Markers(scene, is_terse=True)
    group = _units(scene, base, spans, markers, unpins)
    group = [units for units in group if units.optional_tokens > markers.overhead([units])]
    served = _fitted(scene, base, group, markers, fill, most_pinned)
    return served if served and scene.fits(served) else None


def _units(scene: Scene, base: View, spans: list[MessageSpan], markers: Markers, unpins: bool = False) -> list[Units]:
    if not (spans := [span for span in spans if span.message not in base.removed]):
        return []
    tokens = sum(scene.droppable_tokens(scene.raw, span) for span in spans)
    share = 1 - (len(scene.serve(base).prompt) - scene.room.comfortable_prompt_tokens) / max(1, tokens)
    share = min(share * FILL, keep_ratio(scene.settings, tokens) if scene.settings.ratio_is_explicit else 1)
    found = needs(scene, [span.message for span in spans], share)
    segments = scene.segments(found.is_scored, spans if unpins else None)
    group = (Units.of(scene, span, found, markers.has_notes, segments) for span in spans)
    return [units.emptied("outdated") if scene.tools.is_stale(units.message) else units for units in group]


def _fitted(
    scene: Scene, base: View, group: list[Units], markers: Markers, fill: float, most_pinned: float
) -> Served | None:
    fixed = len(scene.serve(base).prompt) - sum(units.optional_tokens for units in group)
    if not group or not scene.room.fits(least := fixed + markers.overhead(group)) or least > most_pinned:
        return None
    ceiling = int(fill * (scene.room.comfortable_prompt_tokens - fixed))
    if scene.settings.ratio_is_explicit and not scene.is_broad:
        ceiling = min(ceiling, ceiling_for(scene, group))
    return scene.serve(base.plus(page(scene, group, markers, max(0, ceiling))))


def _last_resort(scene: Scene, base: View) -> Served:
    everything = droppable_messages(scene.prompt, scene.settings, last_resort=True)
    for spans in (scene.droppable, everything):
        if served := _squeezed(scene, base, spans, _BRIM, scene.room.context, unpins=spans is everything):
            return served
    raise cannot_fit(scene, base, everything)


def cannot_fit(scene: Scene, base: View, spans: list[MessageSpan]) -> ContextOverflowError:
    pinned = pinned_count(scene, base, spans)
    detail = (
        f"Compression cannot drop {pinned} of them (system text, tools, role markers and images), nor the question. "
    )
    return scene.room.overflow(len(scene.raw), detail)


def pinned_count(scene: Scene, base: View, spans: list[MessageSpan]) -> int:
    prompt, droppable = scene.serve(base).prompt, {span.message for span in spans}
    return int(pinned_tokens(prompt, (span for span in prompt.rendering.spans if span.message in droppable)).sum())
