"""A chat that stands alone, as `Compressor` gets it: one selection over all of it, without notes or a later turn."""

from typing import Any

from pflash.compression.selection.budget import keep_ratio
from pflash.compression.views.admission import adapted_ratio
from pflash.compression.views.repaging import squeeze
from pflash.compression.views.scene import Outcome, Scene
from pflash.compression.views.view import View
from pflash.compression.views.whole_prompt import Selection, select


def serve(scene: Scene, _parent: View | None = None) -> Outcome:
    droppable = sum(scene.droppable_tokens(scene.raw, span) for span in scene.droppable)
    if droppable < scene.threshold and scene.room.fits(len(scene.raw)):
        return Outcome(scene.serve(View()), False)
    return unless_spread(scene, select_all(scene))


def select_all(scene: Scene) -> Selection:
    if not scene.room.fits(len(scene.raw)):
        return squeeze(scene)
    ratio = adapted_ratio(scene, keep_ratio(scene.settings, len(scene.raw)), (span.message for span in scene.droppable))
    return select(scene, scene.droppable, ratio)


def unless_spread(scene: Scene, selection: Selection) -> Outcome:
    """Scores that single nothing out give way to the raw prompt."""
    limit = scene.settings.fallback_spread
    if limit and selection.spread >= limit and scene.room.fits(len(scene.raw)):
        fallback: dict[str, Any] = {"reason": "spread", "spread": selection.spread}
        return Outcome(scene.serve(View()), False, {"pflash_fallback": fallback})
    report = {"keep_ratio": selection.keep_ratio, "lowered_to_fit": selection.lowered_to_fit}
    return Outcome(selection.served, False, report)
