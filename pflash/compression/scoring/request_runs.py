"""The request probe's query: the runs of tokens that it takes for the user's own request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pflash.compression.assets.probes import ALL_TURNS_RULE, LATER_RESERVE, QUERY_CAP, SEEDED_RULE, RequestProbe
from pflash.compression.scoring.inquiry import Asked, Inquiry, MessageRows, Rows, best_rows, run_rows
from pflash.prompt.prompt import Span

_FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Seed:
    """The latest user message's best run tokens, and the runs after it, for which room is reserved."""

    core: Rows
    later: Rows
    reserve: int


@dataclass(frozen=True)
class QuerySet:
    rows: Rows
    is_vague: bool = False
    details: dict[str, Any] = field(default_factory=dict)


Completion = Callable[[Seed], QuerySet]


def ask_by_runs(inquiry: Inquiry, probe: RequestProbe, complete: Completion | None = None) -> Asked:
    """`complete` replaces the probe's own rule."""
    runs = {message: run_rows(inquiry.logits, message, probe.tau) for message in inquiry.messages}
    details: dict[str, Any] = {
        "tau": probe.tau,
        "stub": probe.network is None,
        "candidate_rule": probe.rule,
        "recency_pin": probe.policy.recency_pin_tokens,
        "token_budget": inquiry.task.budget,
        "mandatory_tokens_base": inquiry.mandatory_tokens(),
        "messages": [_describe(inquiry, message, rows) for message, rows in runs.items()],
    }
    if (latest := inquiry.latest) is None:
        return Asked(details=details | {"fallback": "no_human_message"})

    used = _messages_used(inquiry, probe, runs, latest)
    found = _query_set(inquiry, probe, runs, used, complete)
    rows = found.rows[-QUERY_CAP:]
    spans = inquiry.spans(rows)
    pins = spans.copy()
    if recent := min(probe.policy.recency_pin_tokens, latest.rows.size):
        pins.append(Span(latest.rows.end - recent, latest.rows.end))

    fallback = "no_request_runs"
    if len(rows):
        details["abstain"] = _policy_tests(inquiry, probe, rows, {message: runs[message] for message in used})
        reason = details["abstain"]["reason"]
        fallback = f"abstain:{reason}" if reason else "pins_exceed_budget" if inquiry.breaks_budget(pins) else ""
    details |= found.details | {
        "fallback": fallback,
        "query_tokens": len(rows),
        "query_spans": spans,
        "capped": len(rows) == QUERY_CAP < sum(map(len, runs.values())),
        "mandatory_tokens": inquiry.mandatory_tokens(pins),
    }
    if fallback:
        return Asked(is_vague=found.is_vague, details=details)
    return Asked(rows, tuple(pins), is_vague=found.is_vague, details=details)


def _messages_used(
    inquiry: Inquiry, probe: RequestProbe, runs: dict[MessageRows, Rows], latest: MessageRows
) -> list[MessageRows]:
    """The latest user message comes last."""
    users = [message for message in inquiry.messages if message.role == "user"]
    return users[-2:] if not probe.rule and len(runs[latest]) < _FEWEST_TOKENS else [latest]


def _query_set(
    inquiry: Inquiry,
    probe: RequestProbe,
    runs: dict[MessageRows, Rows],
    used: list[MessageRows],
    complete: Completion | None,
) -> QuerySet:
    if probe.rule != SEEDED_RULE:
        return QuerySet(np.concatenate([runs[message] for message in (runs if probe.rule == ALL_TURNS_RULE else used)]))
    latest, everything = used[-1], np.concatenate(list(runs.values()))
    later = everything[everything >= latest.rows.end]
    reserve = min(LATER_RESERVE, len(later))
    seed = Seed(best_rows(runs[latest], inquiry.logits, QUERY_CAP - reserve), later, reserve)
    if complete:
        return complete(seed)
    rows = np.union1d(seed.core, best_rows(later, inquiry.logits, reserve))
    others = everything[everything < latest.rows.begin]
    others = np.concatenate([others, np.setdiff1d(later, rows, assume_unique=True)])
    return QuerySet(np.union1d(rows, best_rows(others, inquiry.logits, QUERY_CAP - len(rows))))


def _policy_tests(inquiry: Inquiry, probe: RequestProbe, rows: Rows, used: dict[MessageRows, Rows]) -> dict[str, Any]:
    policy, length = probe.policy, len(inquiry.logits)
    margins = inquiry.logits[rows].astype(np.float64) - probe.tau
    latest = list(used)[-1]
    share, run_count = len(used[latest]) / latest.rows.size, sum(_run_count(found) for found in used.values())
    tests = {
        "length": policy.min_prompt_tokens <= length <= (policy.max_prompt_tokens or length),
        "mean_margin": margins.mean() >= policy.min_mean_margin,
        "max_margin": margins.max() >= policy.min_max_margin,
        "latest_share": policy.min_latest_share <= share <= policy.max_latest_share,
        "runs": run_count <= (policy.max_runs or run_count),
    }
    return {
        "reason": next((name for name, passed in tests.items() if not passed), ""),
        "mean_margin": float(margins.mean()),
        "max_margin": float(margins.max()),
        "latest_share": share,
        "runs": run_count,
    }


def _run_count(rows: Rows) -> int:
    return int((np.diff(rows, prepend=-2) > 1).sum())


def _describe(inquiry: Inquiry, message: MessageRows, rows: Rows) -> dict[str, Any]:
    entry = {"span": message.rows, "tokens": message.rows.size, "request_tokens": len(rows), "runs": _run_count(rows)}
    return entry | (
        {"logits": inquiry.logits[slice(*message.rows)].tolist()} if inquiry.task.settings.trace_logits else {}
    )
