"""Sums results up by set, ratio and method, with paired bootstrap intervals."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from pflash_tools.evaluation.run_file import Result
from pflash_tools.intervals import paired_interval

Row = dict[str, Any]

POOLED = "all"
_MEASURES = ("survived", "gold_share", "correct")


def summarise(by_case: Sequence[Sequence[Result]]) -> list[Row]:
    """`full` has no ratio, so it stands beside each."""
    groups: dict[tuple[str, float | None], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    names = {results[0].set_name for results in by_case}
    for pooled in (False, True)[: 1 + (len(names) > 1)]:
        for results in by_case:
            ratios = dict.fromkeys(result.keep_ratio for result in results if result.method != "full") or [None]
            for result in sorted(results, key=lambda result: result.method != "pflash"):
                for ratio in ratios if result.method == "full" else [result.keep_ratio]:
                    groups[POOLED if pooled else result.set_name, ratio][result.method].append(result)

    rows = []
    for (name, ratio), methods in groups.items():
        for method, results in methods.items():
            # Only a document's first scoring is cold, at whichever ratio that was.
            of_set = [r for (other, _), group in groups.items() if other == name for r in group.get(method, ())]
            row = {"set": name, "keep_ratio": ratio, "method": method, "questions": len(results)}
            row |= _measures(results, methods.get("pflash"))
            rows.append(row | {"compress_s": _median(of_set, "compress_s"), "prefill_s": _median(results, "prefill_s")})
    return rows


def _measures(results: list[Result], ours: list[Result] | None) -> Row:
    row: Row = {
        "served": statistics.fmean(result.served_tokens / result.prompt_tokens for result in results),
        "over_budget": sum(result.is_over_budget for result in results),
    }
    for measure in (*_MEASURES, "request_first"):
        values = _values(results, measure)
        row[measure] = statistics.fmean(values) if values else None
        if values and ours and ours is not results and measure in _MEASURES:
            row[f"{measure}_lead"] = paired_interval(_values(ours, measure), values)
    return row


def _values(results: list[Result], measure: str) -> list[float]:
    return [value for result in results if (value := getattr(result, measure)) is not None]


def _median(results: list[Result], measure: str) -> float | None:
    return statistics.median(values) if (values := _values(results, measure)) else None


def print_table(rows: Sequence[Row]) -> None:
    titles = {
        "served": "Served",
        "survived": "All gold",
        "gold_share": "Gold tokens",
        "correct": "Correct",
        "request_first": "Request first",
        "compress_s": "Compress s",
        "prefill_s": "Prefill s",
    }
    shown = [key for key in titles if any(row[key] is not None for row in rows)]
    caption = (
        "Percentages. In brackets: pflash's lead over that method, and its 95% interval. Times are with cold caches."
    )
    table = Table("Set", "Keep", "Method", "N", *(titles[key] for key in shown), caption=caption, box=None)
    for row in rows:
        ratio = "default" if row["keep_ratio"] is None else f"{row['keep_ratio']:g}"
        table.add_row(row["set"], ratio, row["method"], str(row["questions"]), *(_cell(row, key) for key in shown))
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _cell(row: Row, key: str) -> str:
    if row[key] is None:
        return ""
    if key.endswith("_s"):
        return f"{row[key]:.2f}"
    note = f" ({row['over_budget']} over)" if key == "served" and row["over_budget"] else ""
    if lead := row.get(f"{key}_lead"):
        note = " ({:+.1f}: {:+.1f} to {:+.1f})".format(*(100 * value for value in lead))
    return f"{100 * row[key]:.1f}{note}"
