"""Survival against the keep ratio, a panel for each set."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pflash_tools.evaluation.report import POOLED, Row

_COLUMNS = 3
_LOOKS = {
    "pflash": ("#0072b2", "o"),
    "bm25": ("#d55e00", "s"),
    "truncation": ("#009e73", "^"),
    "random": ("#777777", "x"),
}


def plot_survival(rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if row["keep_ratio"] is not None and row["method"] in _LOOKS]
    names = list(dict.fromkeys(row["set"] for row in rows))
    columns, lines = min(_COLUMNS, len(names)), -(-len(names) // _COLUMNS)
    figure = Figure((max(6, 3.4 * columns), 2.8 * lines + 0.8), layout="constrained")
    for number, name in enumerate(names, start=1):
        axes = figure.add_subplot(lines, columns, number)
        for method, (colour, marker) in _LOOKS.items():
            own = sorted((r for r in rows if (r["set"], r["method"]) == (name, method)), key=lambda r: r["keep_ratio"])
            if own:
                ratios, survived, shares = ([r[key] for r in own] for key in ("keep_ratio", "survived", "gold_share"))
                axes.plot(ratios, survived, color=colour, marker=marker, markersize=4, label=method)
                axes.plot(ratios, shares, color=colour, linestyle=":", linewidth=1)
        count = next(row["questions"] for row in rows if row["set"] == name)
        axes.set(title=f"{'all sets' if name == POOLED else name} ({count} questions)", xlabel="keep ratio")
        axes.set(ylim=(-0.03, 1.03), xlim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.suptitle("Solid: questions whose evidence all survives. Dotted: gold tokens kept", fontsize=11)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_LOOKS), frameon=False)
    figure.savefig(path, dpi=100)
