"""Stage 2: if the latest request refers back, promotes the earlier tokens that it refers to into the query."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pflash.compression.assets.asset_file import AssetFile, Floats
from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.loading import Completer
from pflash.compression.assets.probes import QUERY_CAP, RequestProbe
from pflash.compression.scoring.diagnostics import floats, integers
from pflash.compression.scoring.inquiry import Inquiry, MessageRows, Rows, best_rows, rows_of, run_rows
from pflash.compression.scoring.request_runs import QuerySet, Seed
from pflash.experiments.combiner import LOGIT_CLAMP, OTHER_FEATURES, PROMOTED_CAP, Combiner, read_combiner
from pflash.prompt.prompt import Span
from pflash.runtime.output_files import append_or_log

_ROWS_AT_ONCE = 4096
_ROLES = ("user", "assistant", "tool")
_ROLE_NUMBERS = {"system": 0, "developer": 0, "user": 1, "assistant": 2, "tool": 3}
_erf = np.frompyfunc(math.erf, 1, 1)


def read_stage2(asset: AssetFile, head: HeadSpec, head_sha256: str, probe: RequestProbe) -> Completer:
    combiner = read_combiner(asset, head, head_sha256, probe)
    return lambda inquiry, seed: Stage2(inquiry, combiner).complete(seed)


class Stage2:
    def __init__(self, inquiry: Inquiry, combiner: Combiner) -> None:
        self._inquiry, self._combiner = inquiry, combiner

    def complete(self, seed: Seed) -> QuerySet:
        inquiry, combiner, latest = self._inquiry, self._combiner, self._inquiry.latest
        assert latest is not None
        of_all = self._mean_input([latest.rows])
        of_core = self._mean_input(inquiry.spans(seed.core)) if len(seed.core) else of_all
        lookback, vague = self._layer(
            "msg_fc2", _gelu(self._layer("msg_fc1", np.concatenate([of_all, of_core])))
        ).tolist()

        earlier = inquiry.messages[: inquiry.messages.index(latest)]
        rows = rows_of(message.rows for message in earlier)
        attention = self._attention(seed.core, rows)
        features = self._features(earlier, attention, of_all, of_core)
        logits = np.full(len(inquiry.logits), np.nan, np.float32)
        logits[rows] = self._layer("fc2", _gelu(self._layer("fc1", self._layer_norm(features)))).ravel()
        if path := inquiry.task.settings.stage2_trace:
            _write_features(path, inquiry, (lookback, vague), seed.core, rows, attention, features, logits[rows])

        promoted = rows[:0]
        if (looks_back := lookback >= combiner.lookback_threshold) and earlier:
            in_runs = np.concatenate([run_rows(logits, message, combiner.run_threshold) for message in earlier])
            promoted = best_rows(in_runs, logits, min(PROMOTED_CAP, QUERY_CAP - seed.reserve - len(seed.core)))
        later = best_rows(seed.later, inquiry.logits, QUERY_CAP - len(seed.core) - len(promoted))
        is_vague, budget = vague >= combiner.vague_threshold, inquiry.task.budget
        report = {
            "active": True,
            "lookback_logit": lookback,
            "vague_logit": vague,
            "lookback": looks_back,
            "promoted_tokens": len(promoted),
            "post_tokens": len(later),
            "widened": is_vague,
            "budget": budget,
            "budget_widened": min(len(logits), budget + is_vague * (budget // 2)),
        }
        return QuerySet(np.concatenate([promoted, seed.core, later]), is_vague, {"stage2": report})

    def _inputs(self, spans: list[Span]) -> Iterator[Floats]:
        """The tap's normed input, a few rows at a time."""
        norm = self._combiner.drafter_norm
        for begin, end in spans:
            for start in range(begin, end, _ROWS_AT_ONCE):
                rows = self._inquiry.session.reading.features(start, min(start + _ROWS_AT_ONCE, end)).reshape(
                    -1, len(norm)
                )
                yield rows / np.sqrt((rows * rows).mean(axis=1, keepdims=True) + self._combiner.rms_epsilon) * norm

    def _mean_input(self, spans: list[Span]) -> Floats:
        total = np.sum([rows.sum(axis=0, dtype=np.float64) for rows in self._inputs(spans)], axis=0)
        return np.asarray(total / sum(span.size for span in spans), np.float32)

    def _attention(self, core: Rows, rows: Rows) -> Floats:
        """[rows, heads]"""
        if not len(core) or not len(rows):
            return np.zeros((len(rows), self._combiner.heads), np.float32)
        visible = np.zeros(len(self._inquiry.logits), np.bool_)
        visible[rows] = True
        return (
            self._inquiry.session.reading.mass_of_rows(core, visible, True).reshape(self._combiner.heads, -1)[:, rows].T
        )

    def _features(self, earlier: list[MessageRows], attention: Floats, of_all: Floats, of_core: Floats) -> Floats:
        features = np.zeros((len(attention), OTHER_FEATURES), np.float32)
        request = self._layer("lat_all", of_all)
        features[:, 71:] = np.concatenate([request, self._layer("lat_s1", of_core)])
        done = 0
        for index, message in enumerate(earlier):
            own, size = features[done : done + message.rows.size], message.rows.size
            own[:, 0] = math.log1p(len(earlier) - index)
            own[:, 1 + _ROLES.index(message.role)] = 1
            own[:, 4], own[:, 5] = np.arange(size) / size, math.log1p(size)
            own[:, 6] = np.clip(self._inquiry.logits[slice(*message.rows)], -LOGIT_CLAMP, LOGIT_CLAMP)
            own[:, 7:39] = np.concatenate([self._layer("cand", rows) for rows in self._inputs([message.rows])])
            done += size
        features[:, 39:71] = features[:, 7:39] * request
        return np.concatenate([np.log1p(len(attention) * attention), features], axis=1)

    def _layer(self, name: str, values: Floats) -> Floats:
        weight, bias = self._combiner.layers[name]
        return values @ weight.T + bias

    def _layer_norm(self, values: Floats) -> Floats:
        weight, bias = self._combiner.layers["norm"]
        deviation = np.sqrt(values.var(axis=1, keepdims=True) + self._combiner.epsilon)
        return np.asarray((values - values.mean(axis=1, keepdims=True)) / deviation * weight + bias, np.float32)


def _write_features(
    path: Path,
    inquiry: Inquiry,
    verdicts: tuple[float, float],
    core: Rows,
    rows: Rows,
    attention: Floats,
    features: Floats,
    logits: Floats,
) -> None:
    messages = [(_ROLE_NUMBERS[role], *span) for _, role, span in sorted(inquiry.system_messages + inquiry.messages)]
    header = integers([len(inquiry.logits), len(rows), features.shape[1], len(core), len(messages)]) + floats(verdicts)
    body = integers(messages) + integers(core) + integers(rows) + b"".join(map(floats, (attention, features, logits)))
    append_or_log(path, b"S2F2" + header + body)


def _gelu(values: Floats) -> Floats:
    return np.asarray(0.5 * values * (1 + _erf(values / math.sqrt(2)).astype(np.float32)), np.float32)
