"""A request's text as an HTML page: shaded by score, and marked kept, dropped or recalled."""

from collections.abc import Sequence
from html import escape

import numpy as np

from pflash.compression.pipeline import Prepared
from pflash.compression.views.reasons import Reasoned, reasoned
from pflash.compression.views.scene import mass_by_unit

_SHADES = 6
PAGE_START = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>What pflash kept</title>
<style>
body {{ font: 15px system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1b1b1b }}
h1 {{ font-size: 1.4rem }} h2 {{ font-size: 1.15rem; margin-top: 2.5rem }}
h3 {{ font-size: .9rem; margin: 1.5rem 0 .4rem; color: #555 }}
.unit {{ display: grid; grid-template-columns: 5.5rem 1fr 11rem; border-left: 4px solid }}
.unit::before {{ content: attr(data-state); font-size: 12px; padding: 2px 6px; background: #fff }}
.unit::after {{ content: attr(data-reason); font-size: 12px; padding: 2px 6px; background: #fff;
  overflow-wrap: anywhere }}
.unit pre {{ margin: 0; padding: 0 .5rem; font: 13px/1.45 ui-monospace, monospace; white-space: pre-wrap;
  overflow-wrap: anywhere }}
[data-state=kept] {{ color: #17692f }} [data-state=recalled] {{ color: #1554b3 }}
[data-state=dropped] {{ color: #707070; border-left-color: #ddd }}
.unit:not([data-state=dropped]) pre {{ color: #111 }}
.scale span {{ padding: 0 .6rem; border: 1px solid #ddd }}
{shades}
</style>
<h1>What pflash kept</h1>
<p class="scale">Score per token, from the median or less to over four times that: {scale}</p>
""".format(
    shades=" ".join(f".shade{level} {{ background: rgb(255 176 32 / {level * 13}%) }}" for level in range(_SHADES)),
    scale="".join(f'<span class="shade{level}"></span>' for level in range(_SHADES)),
)


def inspection_section(title: str, prepared: Prepared, names: Sequence[str] = ()) -> str:
    """A page is `PAGE_START` and any number of these. `names` head the messages in place of their roles."""
    served = f"{len(prepared.served.prompt):,} of {prepared.raw_tokens:,} tokens served"
    parts = [f"<h2>{escape(title)}</h2><p>{served}{'' if prepared.scored else '; not scored this turn'}.</p>"]
    if judged := prepared.report.get("unified", {}).get("judgement"):
        parts.append(f"<p>The request needs: {judged['need']} ({escape(judged['reason'])}).</p>")
    for index, stretches in enumerate(reasoned(prepared.chat, prepared.served.view, by_unit=True)):
        message = prepared.chat.messages[index]
        parts.append(f"<h3>{index + 1}. {escape(names[index]) if names else message.role}</h3>")
        for it, ratio in zip(stretches, _ratios(prepared, index, stretches), strict=True):
            shade = int(np.clip(np.ceil(2 * np.log2(max(ratio, 1))), 0, _SHADES - 1))
            marks = f'data-reason="{escape(it.reason)}" class="unit shade{shade}" data-state="{it.state}"'
            hint = f' title="{ratio:.2f} times the median"' if ratio else ""
            text = escape(prepared.chat.readable(message.data[it.begin : it.end].decode(errors="replace")))
            # A parser drops the first newline of a pre element.
            parts.append(f"<div {marks}{hint}><pre>\n{text}</pre></div>")
    return "".join(parts)


def _ratios(prepared: Prepared, message: int, stretches: list[Reasoned]) -> list[float]:
    """The mass per token of each over the median one's; 0 if that is unknown."""
    if prepared.scored is None or len(stretches) < 2:
        return [0.0] * len(stretches)
    mass, tokens = mass_by_unit(*prepared.scored, message, [0, *(it.end for it in stretches)])
    density = mass / np.maximum(tokens, 1)
    return list(density / (np.median(density) or 1))
