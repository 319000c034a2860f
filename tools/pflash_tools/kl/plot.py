"""A line for each setting: its divergence, and what it costs in time."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from pflash_tools.kl.comparing import Row

_COLOUR = "#0072b2"
_LINEAR_BELOW = 1e-4  # the axis is logarithmic above, and can still show a divergence of 0


def plot_settings(rows: Sequence[Row], title: str, path: Path) -> None:
    labels = [row["setting"].replace("$", r"\$") for row in rows]
    figure = Figure((7.5 + 0.075 * max(map(len, labels)), 1.3 + 0.32 * len(rows)), layout="constrained")
    quality, first_token, decode = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    for line, row in enumerate(rows):
        quality.plot(row["kl_interval"], [line, line], color=_COLOUR, marker="|")
        quality.plot(row["kl"], line, color=_COLOUR, marker="o", markersize=4)
        if row["first_token_s"] is not None:
            first_token.barh(line, row["first_token_s"], 0.6, color=_COLOUR)
            decode.barh(line, 1000 / row["decode_tok_s"], 0.6, color=_COLOUR)
    least = min(row["kl_interval"][0] for row in rows)
    if least > 0:
        quality.set_xscale("log")
    else:
        quality.set_xscale("symlog", linthresh=_LINEAR_BELOW)
    quality.set_yticks(range(len(rows)), labels)
    quality.set(xlabel="KL in nats, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    first_token.set(xlabel="first token, s")
    decode.set(xlabel="decode, ms per token")
    for axes in (quality, first_token, decode):
        axes.grid(axis="x", alpha=0.25)
    figure.suptitle(title.replace("$", r"\$"), fontsize=10)
    figure.savefig(path, dpi=100)
