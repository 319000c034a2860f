"""Query candidates and the pin: the probe segments that look most like a request, by rank alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.inquiry import Asked, Inquiry, MessageRows, Rows, best_rows, rows_of
from pflash.compression.selection.scores import Mass
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.prompt.prompt import Span

_EXTENT_CAP = 512
_DEVIATIONS_PER_MAD, _LEAST_DEVIATION = 1.4826, 0.25


@dataclass(frozen=True)
class Ranking:
    """A message's units, best first; of equals, the later."""

    begins: Rows
    ends: Rows
    scores: Mass

    def top(self, margin: float | None, cap: int) -> list[Span]:
        """Those within `margin` of the best or, with none, above the first largest drop; whole, as far as they fit."""
        count = len(self.scores)
        if margin is not None:
            count = int(np.count_nonzero(self.scores[0] - self.scores <= margin))
        elif count >= 3:
            count = int(np.argmin(np.diff(self.scores))) + 1
        taken = []
        for begin, end in zip(self.begins[:count].tolist(), self.ends[:count].tolist(), strict=True):
            if end - begin <= cap:
                taken.append(Span(begin, end))
                cap -= end - begin
        return taken


class RankedUnits:
    def __init__(self, inquiry: Inquiry, settings: Settings) -> None:
        self._inquiry, self._settings = inquiry, settings
        cuts = inquiry.segmenter.probe_cuts(inquiry.task.pinned)
        self.system_used = False
        self.by_message = self._rank(inquiry.messages, cuts)
        if not self.by_message:
            self.system_used, self.by_message = True, self._rank(inquiry.system_messages, cuts)
        if not self.by_message:
            raise CompressionError("mapping_failed", "the request probe found no unit in any message")
        self._latest = self.by_message.get(inquiry.latest) if inquiry.latest else None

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
        return sum(len(ranking.scores) for ranking in self.by_message.values())

    def _rank(self, messages: list[MessageRows], cuts: Rows) -> dict[MessageRows, Ranking]:
        ranked = {}
        for message in messages:
            begin, end = message.rows
            edges = np.concatenate(
                [[begin], cuts[np.searchsorted(cuts, begin, "right") : np.searchsorted(cuts, end)], [end]]
            )
            scores = _unit_scores(self._inquiry.logits[begin:end], edges[:-1] - begin, self._settings.unit_score)
            order = np.flatnonzero(np.isfinite(scores))[::-1]
            if len(order := order[np.argsort(-scores[order], kind="stable")]):
                ranked[message] = Ranking(edges[order], edges[order + 1], scores[order])
        return ranked

    def _candidates(self) -> Asked:
        inquiry, settings = self._inquiry, self._settings
        others = [message for message in reversed(self.by_message) if message != inquiry.latest]
        messages = sorted(others, key=lambda message: -self.by_message[message].scores[0])
        prominence = self._latest_prominence()
        is_null = bool(others) and prominence is not None and prominence < settings.null_margin
        if inquiry.latest and self._latest and not is_null:
            messages.insert(0, inquiry.latest)
        messages = messages[: settings.query_candidates]

        chosen = [self._extent(self.by_message[message]) for message in messages]
        scores = [float(self.by_message[message].scores[0]) for message in messages]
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
        if not self._latest or len(scores := self._latest.scores) < 3:
            return None
        deviation = _DEVIATIONS_PER_MAD * np.median(np.abs(scores - np.median(scores)))
        return float((scores[0] - np.median(scores)) / max(deviation, _LEAST_DEVIATION))

    def _extent(self, units: Ranking) -> tuple[Rows, int]:
        """The query's rows, and how many units they come from."""
        if len(best := np.arange(units.begins[0], units.ends[0])) > _EXTENT_CAP:
            return best_rows(best, self._inquiry.logits, _EXTENT_CAP), 1
        taken = units.top(self._settings.extent, _EXTENT_CAP)
        return rows_of(taken), len(taken)

    def _window_score(self) -> float | None:
        inquiry = self._inquiry
        windows, contents = ([w.rows for w in inquiry.task.query.windows], [m.rows for m in inquiry.messages])
        rows = np.intersect1d(rows_of(windows), rows_of(contents), assume_unique=True)
        if not len(rows):
            return None
        score = float(_unit_scores(inquiry.logits[rows], np.zeros(1, np.int64), self._settings.unit_score)[0])
        return score if math.isfinite(score) else None

    def _pin(self, other_pins: tuple[Span, ...]) -> tuple[list[Span], int]:
        cap = self._settings.query_pin
        while (pin := self._latest.top(self._settings.pin_margin, cap) if self._latest else []) and (
            self._inquiry.mandatory_tokens((*other_pins, *pin)) > self._inquiry.task.budget
        ):
            cap //= 2
        return sorted(pin), cap


def _unit_scores(logits: Floats, starts: Rows, how: str) -> Mass:
    """Of the finite logits; a unit without any gets a score that is not finite."""
    finite = np.isfinite(logits)
    if how == "max":
        return np.maximum.reduceat(np.where(finite, logits, -np.inf), starts).astype(np.float64)
    counts = np.add.reduceat(finite.astype(np.int64), starts)
    sums = np.add.reduceat(np.where(finite, logits, 0).astype(np.float64), starts)
    return np.where(counts, sums / np.maximum(counts, 1), -np.inf)


def _softmax(scores: list[float], temperature: float) -> Mass:
    weights: Mass = np.exp((np.array(scores) - max(scores)) / temperature)
    return weights / float(weights.sum())
