"""Each setting's divergence from the reference at every position, and the report that sets them side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from pflash import _native
from pflash_tools.intervals import paired_interval
from pflash_tools.kl.predictions import Predictions, divergence, look_up
from pflash_tools.kl.running import Setting, Speeds

Row = dict[str, Any]


@dataclass(frozen=True)
class Compared:
    label: str
    divergences: NDArray[np.float64]  # [windows, scored]
    same_choice: float  # the share of positions with the reference's likeliest token
    costs: Speeds | None = None


def run_against(reference: Predictions, setting: Setting, phase: _native.Phase) -> Compared:
    windows, scored, top = reference.ids.shape
    ids, logprobs = reference.ids.reshape(-1, top), reference.logprobs.reshape(-1, top)
    divergences, agreed, done = np.empty(len(ids)), 0, 0
    for rows in setting.logprobs(reference.tokens, scored, phase):
        own = slice(done, done := done + len(rows))
        divergences[own] = divergence(logprobs[own], np.take_along_axis(rows, ids[own], -1))
        agreed += int((rows.argmax(-1) == ids[own, 0]).sum())
    return Compared(setting.label, divergences.reshape(windows, scored), agreed / len(ids), setting.costs)


def saved_against(reference: Predictions, saved: Predictions) -> Compared:
    found = map(look_up, reference.ids, saved.ids, saved.logprobs)
    divergences = np.array(list(map(divergence, reference.logprobs, found)))
    return Compared(saved.source, divergences, float((saved.ids[..., 0] == reference.ids[..., 0]).mean()))


def summarise(outcomes: Sequence[Compared]) -> list[Row]:
    """The first is the baseline. Positions in one window are alike, so the intervals resample whole windows."""
    baseline, rows = outcomes[0].divergences.mean(-1).tolist(), []
    for outcome in outcomes:
        by_window, costs = outcome.divergences.mean(-1).tolist(), outcome.costs
        mean, *interval = paired_interval(by_window, [0] * len(by_window))
        change, *change_interval = paired_interval(by_window, baseline)
        rows.append(
            {
                "setting": outcome.label,
                "kl": mean,
                "kl_interval": interval,
                "kl_change": change,
                "kl_change_interval": change_interval,
                "kl_p99": float(np.percentile(outcome.divergences, 99)),
                "same_top_token": outcome.same_choice,
                "first_token_s": costs and costs.first_token_seconds,
                "decode_tok_s": costs and costs.decode_tokens_per_second,
            }
        )
    return rows


def print_table(rows: Sequence[Row], title: str) -> None:
    headings = ("KL (95%)", "change from the first (95%)", "99th percentile", "same top token", "first token")
    table = Table("setting", *headings, "decode", title=title, box=None)
    for row in rows:
        is_timed = row["first_token_s"] is not None
        table.add_row(
            row["setting"],
            "{:.5f} ({:.5f} to {:.5f})".format(row["kl"], *row["kl_interval"]),
            ""
            if row is rows[0]
            else "{:+.5f} ({:+.5f} to {:+.5f})".format(row["kl_change"], *row["kl_change_interval"]),
            f"{row['kl_p99']:.4f}",
            f"{row['same_top_token']:.1%}",
            f"{row['first_token_s']:.3f} s" if is_timed else "",
            f"{row['decode_tok_s']:.1f} tok/s" if is_timed else "",
        )
    Console(width=240, markup=False, emoji=False).print(table)
