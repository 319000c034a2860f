"""Query candidates and the pin: the probe segments that look most like a request, by rank alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pflash.assets.asset_file import Floats
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.prompt.prompt import Span
from pflash.scoring.inquiry import Asked, Inquiry, Message, Rows, best_rows, rows_of
from pflash.selection.scores import Mass

_EXTENT_CAP = 512
_DEVIATIONS_PER_MAD, _LEAST_DEVIATION = 1.4826, 0.25


@dataclass(frozen=True)
class Unit:
    rows: Span
    score: float


class RankedUnits:
    def __init__(self, inquiry: Inquiry, settings: Settings) -> None:
        self._inquiry, self._settings = inquiry, settings
        cuts = inquiry.segmenter.probe_cuts(inquiry.task.pinned)
        self.system_used = False
        self.by_message = self._rank(inquiry.messages, cuts)  # each message's best first
        if not self.by_message:
            self.system_used, self.by_message = True, self._rank(inquiry.system_messages, cuts)
        if not self.by_message:
            raise CompressionError("mapping_failed", "the request probe found no unit in any message")
        self._latest = self.by_message.get(inquiry.latest, []) if inquiry.latest else []

    def ask(self, by_runs: Asked) -> Asked:
        """Candidates replace what the runs gave; a pin alone adds to it."""
        asked = by_runs
        report: dict[str, Any] = {"candidates_k": self._settings.query_candidates, "units": self.count}
        if self._settings.query_candidates:
            asked = self._candidates()
            report |= asked.details
            asked = replace(asked, details=by_runs.details | {"fallback": "replaced_by_query_candidates"})
        pin, cap = self._pin(asked.pins)
        report |= {"pin": pin, "pin_tokens": sum(span.size for span in pin), "pin_cap_used": cap}
        return replace(asked, pins=(*asked.pins, *pin), details=asked.details | {"query": report})

    @property
    def count(self) -> int:
        return sum(map(len, self.by_message.values()))

    def _rank(self, messages: list[Message], cuts: Rows) -> dict[Message, list[Unit]]:
        ranked = {}
        for message in messages:
            begin, end = message.rows
            edges = np.concatenate(
                [[begin], cuts[np.searchsorted(cuts, begin, "right") : np.searchsorted(cuts, end)], [end]]
            )
            scores = _unit_scores(self._inquiry.logits[begin:end], edges[:-1] - begin, self._settings.unit_score)
            units = [
                Unit(Span(*pair), score)
                for *pair, score in zip(edges.tolist(), edges[1:].tolist(), scores, strict=False)
            ]
            if units := [unit for unit in reversed(units) if math.isfinite(unit.score)]:
                ranked[message] = sorted(units, key=lambda unit: -unit.score)
        return ranked

    def _candidates(self) -> Asked:
        inquiry, settings = self._inquiry, self._settings
        others = [message for message in reversed(self.by_message) if message != inquiry.latest]
        messages = sorted(others, key=lambda message: -self.by_message[message][0].score)
        prominence = self._latest_prominence()
        is_null = bool(others) and prominence is not None and prominence < settings.null_margin
        if inquiry.latest and self._latest and not is_null:
            messages.insert(0, inquiry.latest)
        messages = messages[: settings.query_candidates]

        chosen = [self._extent(self.by_message[message]) for message in messages]
        scores = [self.by_message[message][0].score for message in messages]
        window_score = self._window_score() if settings.window_weight is None else None
        shares = _softmax(scores + ([] if window_score is None else [window_score]), settings.temperature)
        shares = shares * (1 - (settings.window_weight or 0) - settings.end_weight)
        weights = shares[: len(messages)].tolist()
        window_weight = settings.window_weight or float(shares[len(messages) :].sum())

        parts = [weight * inquiry.mass_of(rows) for weight, (rows, _) in zip(weights, chosen, strict=True)]
        if window_weight:
            parts.append(window_weight * inquiry.window_mass)
        if settings.end_weight:
            parts.append(settings.end_weight * inquiry.mass_of(np.array([inquiry.segmenter.main.end - 1])))
        mass = np.sum(parts, axis=0) if settings.aggregation == "softmax" else np.max(parts, axis=0)

        described: list[dict[str, Any]] = [
            {
                "message": m.number,
                "units": units,
                "tokens": len(rows),
                "query_spans": inquiry.spans(rows),
                "score": s,
                "weight": w,
            }
            for m, (rows, units), s, w in zip(messages, chosen, scores, weights, strict=True)
        ]
        blend = {"probe": sum(weights), "tw": window_weight, "end": settings.end_weight, "tw_score": window_score}
        details = {"latest_z": prominence, "latest_null": is_null, "candidates": described, "blend": blend}
        return Asked(np.unique(np.concatenate([rows for rows, _ in chosen])), mass=mass / mass.sum(), details=details)

    def _latest_prominence(self) -> float | None:
        """How many robust deviations the latest message's best unit stands above its median."""
        if len(self._latest) < 3:
            return None
        scores = np.array([unit.score for unit in self._latest])
        deviation = _DEVIATIONS_PER_MAD * np.median(np.abs(scores - np.median(scores)))
        return float((scores[0] - np.median(scores)) / max(deviation, _LEAST_DEVIATION))

    def _extent(self, units: list[Unit]) -> tuple[Rows, int]:
        """The query's rows, and how many units they come from."""
        if units[0].rows.size > _EXTENT_CAP:
            return best_rows(np.arange(*units[0].rows), self._inquiry.logits, _EXTENT_CAP), 1
        taken = _top_units(units, self._settings.extent, _EXTENT_CAP)
        return rows_of(taken), len(taken)

    def _window_score(self) -> float | None:
        inquiry = self._inquiry
        windows, contents = ([w.rows for w in inquiry.task.query.windows], [m.rows for m in inquiry.messages])
        rows = np.intersect1d(rows_of(windows), rows_of(contents), assume_unique=True)
        scores = (
            _unit_scores(inquiry.logits[rows], np.zeros(1, np.int64), self._settings.unit_score) if len(rows) else []
        )
        return next((score for score in scores if math.isfinite(score)), None)

    def _pin(self, other_pins: tuple[Span, ...]) -> tuple[list[Span], int]:
        cap = self._settings.query_pin
        while (pin := _top_units(self._latest, self._settings.pin_margin, cap)) and (
            self._inquiry.mandatory_tokens((*other_pins, *pin)) > self._inquiry.task.budget
        ):
            cap //= 2
        return sorted(pin), cap


def _unit_scores(logits: Floats, starts: Rows, how: str) -> list[float]:
    """Of the finite logits; a unit without any gets a score that is not finite."""
    finite = np.isfinite(logits)
    if how == "max":
        return np.maximum.reduceat(np.where(finite, logits, -np.inf), starts).tolist()  # type: ignore[no-any-return]
    counts = np.add.reduceat(finite.astype(np.int64), starts)
    sums = np.add.reduceat(np.where(finite, logits, 0).astype(np.float64), starts)
    return np.where(counts, sums / np.maximum(counts, 1), -np.inf).tolist()  # type: ignore[no-any-return]


def _top_units(ranked: list[Unit], margin: float | None, cap: int) -> list[Span]:
    """Those within `margin` of the best or, with none, above the first largest drop; whole, as far as they fit."""
    if margin is not None:
        ranked = [unit for unit in ranked if ranked[0].score - unit.score <= margin]
    elif len(ranked) >= 3:
        ranked = ranked[: int(np.argmin(np.diff([unit.score for unit in ranked]))) + 1]
    taken = []
    for unit in ranked:
        if unit.rows.size <= cap:
            taken.append(unit.rows)
            cap -= unit.rows.size
    return taken


def _softmax(scores: list[float], temperature: float) -> Mass:
    weights: Mass = np.exp((np.array(scores) - max(scores)) / temperature)
    return weights / float(weights.sum())
