"""Makes a conversation fit the context by paging all of it afresh. Whatever is left out can still be recalled."""

from collections.abc import Iterator

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.admission import cap_for, is_fresh_read, refusal
from pflash.compression.views.paging import Ranking, evenly, overhead, page
from pflash.compression.views.scene import Scene, Served
from pflash.compression.views.units import Units
from pflash.compression.views.view import View
from pflash.compression.views.whole_prompt import Selection, select
from pflash.prompt.pins import droppable_turns, pinned_tokens

_FILL = 0.75  # of the spare room, so that the next turns can be appended


def repage(scene: Scene, rank: Ranking, wanted_whole: set[int]) -> Served:
    """Gives up, in turn: the newest results and `wanted_whole`; notes and markers; short turns."""
    for served in _paged(scene, rank, wanted_whole):
        if scene.fits(served):
            return served
    return squeeze(scene).served


def repage_gently(scene: Scene, rank: Ranking, wanted_whole: set[int]) -> Served | None:
    """For a view that still fits but leaves little room to answer."""
    served = next(_paged(scene, rank, wanted_whole))
    return served if len(served.prompt) <= scene.room.comfortable_prompt_tokens else None


def squeeze(scene: Scene) -> Selection:
    """A whole-prompt selection that fits."""
    ratio, limit = keep_ratio(scene.settings, len(scene.raw)), scene.room.comfortable_prompt_tokens
    for last_resort in (False, True):
        pinned = pinned_tokens(scene.raw, droppable_turns(scene.raw, scene.settings, last_resort)).sum()
        if scene.room.fits(int(pinned)):
            turns = droppable_turns(scene.prompt, scene.settings, last_resort)
            selection = select(scene, turns, ratio, scene.settings.paragraph_join, limit)
            if scene.fits(selection.served):
                return selection
    detail = f"Compression cannot drop {pinned} of them (system text, tools and role markers), nor the question. "
    raise scene.room.overflow(len(scene.raw), detail)


def _paged(scene: Scene, rank: Ranking, wanted_whole: set[int]) -> Iterator[Served]:
    pageable = [Units.of(scene, turn) for turn in scene.droppable if not refusal(scene, turn)]
    pageable = [units for units in pageable if units.optional_tokens > 2 * overhead(scene, [units])]
    newest = [units for units in pageable if units.message in scene.trailing_run()]
    spared = wanted_whole | {units.message for units in newest if units.optional_tokens < scene.threshold}
    spared |= {units.message for units in pageable if is_fresh_read(scene, units.message)}
    yield _page_together(scene, [units for units in pageable if units.message not in spared], rank)
    if spared:
        yield _page_together(scene, pageable, rank)


def _page_together(scene: Scene, group: list[Units], rank: Ranking) -> Served:
    fixed = len(scene.raw) - sum(units.optional_tokens for units in group)
    if not group or not scene.room.fits(fixed + (least := overhead(scene, group))):
        return scene.serve(View())
    cap = int(_FILL * (scene.room.comfortable_prompt_tokens - fixed))
    if rank is not evenly:
        cap = min(cap, cap_for(scene, group))
    stale = [units.message for units in group if scene.tools.is_stale(units.message)]
    return scene.serve(page(scene, group, max(cap, least), rank, emptied=stale))
