"""The unified view: each turn appends to what was served before, paging long new messages and recalling old units."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pflash.compression.views import recall
from pflash.compression.views.admission import Intake, admit
from pflash.compression.views.paging import Ranking, by_density, evenly, page
from pflash.compression.views.repaging import repage, repage_gently, trimmed
from pflash.compression.views.rereads import with_shown_lines_held
from pflash.compression.views.scene import Outcome, Scene, Served
from pflash.compression.views.view import View
from pflash.errors import CompressionError

log = logging.getLogger(__name__)


def serve(scene: Scene, parent: View | None, reset: str | None = None) -> Outcome:
    return _Turn(scene, parent, reset).outcome()


class _Turn:
    def __init__(self, scene: Scene, parent: View | None, reset: str | None) -> None:
        self._scene, self._settings, self._parent = scene, scene.settings, parent
        self._since = parent.length if parent else 0
        self._continued = scene.serve(parent or View())
        self._rank: Ranking = evenly if scene.is_broad else by_density
        self._confirmed = self._confirmed_reads()
        self._asked_for = scene.omitted_but_asked_for(self._continued.view)
        self._report: dict[str, Any] = {
            "decision": "raw",
            "reason": None,
            "reset": reset,
            "admission": [],
            "recall": [],
        }

    def outcome(self) -> Outcome:
        scene = self._scene
        if self._since > scene.last and self._asked_for:
            return serve(scene, None, reset="new_pin")
        if self._since > scene.last and scene.fits(self._continued):
            return self._finish(self._continued, "repeat")
        try:
            intake = admit(scene, self._continued, self._since)
            if scene.is_broad and (answer := self._show_everything(intake)):
                return answer
            return self._within_context(self._extended(intake))
        except CompressionError as error:
            if self._settings.fail_closed or not scene.fits(self._continued):
                raise
            log.warning("%s; serving the new messages whole", error)
            self._report["reason"] = "unscored"
            report = self._finish(self._continued).report | {"pflash_fallback": {"reason": error.reason}}
            return Outcome(self._continued, False, report)

    def _extended(self, intake: Intake) -> Served:
        scene, view = self._scene, self._continued.view
        view = view.plus(intake.trims, *(page(scene, group, cap, self._rank) for group, cap in intake.groups))
        kept = {region.message: sum(region.held) for region in view.regions}
        for verdict in intake.verdicts:
            verdict.kept_units = kept.get(verdict.message, verdict.units)
            if verdict.decision == "region" and verdict.message not in kept:
                verdict.decision = "nothing_dropped"
        self._report["admission"] = [asdict(verdict) for verdict in intake.verdicts]

        if view.regions:
            view = with_shown_lines_held(scene, view, self._since)
        chosen = self._units_to_recall(view) if self._since <= scene.last else {}
        self._report["recall"] = recall.describe(scene, view, chosen)
        return scene.serve(recall.with_block(scene, view, chosen))

    def _units_to_recall(self, view: View) -> recall.Chosen:
        scene, settings = self._scene, self._settings
        earlier = [recall.still_true(scene, region) for region in view.regions if region.message < self._since]
        earlier = [region for region in earlier if region.omitted]
        chosen = {region.message: region.omitted for region in earlier if region.message in self._confirmed}
        role = scene.chat.messages[-1].role
        scored = [region for region in earlier if region.message not in chosen]
        if scored and settings.recall and role in ("user", "tool"):
            paged_now = [region for region in view.regions if region.message >= self._since]
            missed, self._report["recall_gate"] = recall.choose(scene, scored, paged_now, view.removed)
            chosen |= missed
        for region in view.regions:
            if named := set(self._asked_for.get(region.message, ())).intersection(region.omitted):
                chosen[region.message] = sorted(named.union(chosen.get(region.message, ())))
        return chosen

    def _confirmed_reads(self) -> set[int]:
        """The reads that a new result calls unchanged: the agent asked for them again, and takes them to be whole."""
        tools = self._scene.tools
        return {read for at, read in tools.confirmed_reads.items() if at >= self._since and not tools.is_stale(read)}

    def _within_context(self, served: Served) -> Outcome:
        scene = self._scene
        if scene.has_room(served):
            return self._finish(served)
        if roomier := trimmed(scene, served.view):
            return self._after_reset(roomier, "old_steps", self._report["recall"])
        if scene.fits(served) and not served.view.removed:
            roomier = repage_gently(scene, self._rank, self._confirmed) if served.view.regions else None
            return self._after_reset(roomier, "context") if roomier else self._finish(served)
        return self._after_reset(repage(scene, self._rank, self._confirmed), "context")

    def _show_everything(self, intake: Intake) -> Outcome | None:
        scene = self._scene
        is_missing_text = any(region.omitted for region in self._continued.view.regions)
        if not is_missing_text and (not intake.groups or self._settings.ratio_is_explicit):
            return None
        if len(scene.raw) <= scene.room.comfortable_prompt_tokens:
            return self._after_reset(scene.serve(View()), "broad_question")
        return self._after_reset(trimmed(scene, View()) or repage(scene, evenly, set()), "broad_question")

    def _after_reset(self, served: Served, why: str, recalled: Sequence[object] = ()) -> Outcome:
        self._report |= {"reason": why, "reset": why if self._parent else self._report["reset"], "recall": [*recalled]}
        outcome = self._finish(served, "region" if served.view.regions else "raw" if served.view.is_raw else "trim")
        return Outcome(served, True, outcome.report | {"lowered_to_fit": not served.view.is_raw})

    def _finish(self, served: Served, decision: str | None = None) -> Outcome:
        view = served.view
        if decision is None:
            paged = any(region.message >= self._since for region in view.regions)
            steps = ["region"] * paged + ["recall"] * bool(self._report["recall"])
            decision = "_".join(steps) or ("continue" if self._parent else "raw" if view.is_raw else "trim")
        self._report |= {"decision": decision, "regions": len(view.regions), "removed": len(view.removed)}
        self._report["trimmed"] = len((view.without_reasoning | view.cut_arguments) - view.removed)
        return Outcome(served, decision not in ("raw", "repeat"), {"unified": self._report})
