"""A request's text as an HTML page: shaded by score, and marked kept, dropped or recalled."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise

import numpy as np

from pflash.compression.pipeline import Prepared
from pflash.compression.views.scene import mass_by_unit
from pflash.compression.views.view import Excerpt
from pflash.prompt.prompt import Span

_SHADES = 6
PAGE_START = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>What pflash kept</title>
<style>
body {{ font: 15px system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1b1b1b }}
h1 {{ font-size: 1.4rem }} h2 {{ font-size: 1.15rem; margin-top: 2.5rem }}
h3 {{ font-size: .9rem; margin: 1.5rem 0 .4rem; color: #555 }}
.unit {{ display: grid; grid-template-columns: 5.5rem 1fr; border-left: 4px solid }}
.unit::before {{ content: attr(data-state); font-size: 12px; padding: 2px 6px; background: #fff }}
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
    for index, message in enumerate(prepared.chat.messages):
        parts.append(f"<h3>{index + 1}. {escape(names[index]) if names else message.role}</h3>")
        for span, state, ratio in _units(prepared, index):
            shade = int(np.clip(np.ceil(2 * np.log2(max(ratio, 1))), 0, _SHADES - 1))
            hint = f' title="{ratio:.2f} times the median"' if ratio else ""
            text = escape(message.data[slice(*span)].decode(errors="replace"))
            # A parser drops the first newline of a pre element.
            parts.append(f'<div class="unit shade{shade}" data-state="{state}"{hint}><pre>\n{text}</pre></div>')
    return "".join(parts)


def _units(prepared: Prepared, message: int) -> Iterator[tuple[Span, str, float]]:
    """Each with its state, and its mass per token over the median unit's; 0 if that is unknown."""
    view, size = prepared.served.view, len(prepared.chat.messages[message].data)
    excerpts = {
        "recalled": [piece for pieces in view.recalled.values() for piece in pieces],
        "kept": []
        if message in view.removed
        else [it for it, quoted in view.pieces(prepared.chat, message) if not quoted],
    }
    states = np.zeros(size, np.uint8)
    for code, pieces in enumerate(excerpts.values(), start=1):
        for piece in pieces:
            if isinstance(piece, Excerpt) and piece.message == message:
                states[piece.begin : piece.end] = code
    region_cuts = next((region.cuts for region in view.regions if region.message == message), ())
    cuts = sorted({0, size, *region_cuts, *(np.flatnonzero(np.diff(states)) + 1).tolist()})
    ratios = _ratios(prepared, message, cuts) if region_cuts else [0.0] * (len(cuts) - 1)
    for (begin, end), ratio in zip(pairwise(cuts), ratios, strict=True):
        yield Span(begin, end), ("dropped", *excerpts)[states[begin]], ratio


def _ratios(prepared: Prepared, message: int, cuts: list[int]) -> list[float]:
    if prepared.scored is None:
        return [0.0] * (len(cuts) - 1)
    mass, tokens = mass_by_unit(*prepared.scored, message, cuts)
    density = mass / np.maximum(tokens, 1)
    return list(density / (np.median(density) or 1))
