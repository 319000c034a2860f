"""How much of a prompt is kept."""

import numpy as np

from pflash.compression.selection.scores import Mass
from pflash.compression.selection.segments import cuts_follow_text, grid_cuts, segment_tokens, tokens_touching
from pflash.config.settings import Settings
from pflash.prompt.pins import Mask

VAGUE_WIDENING = 1.5
_NUCLEUS = 0.7  # of the mass
_WIDEST = 0.58  # of the tokens; to keep more than this saves too little to be worth a risk


def keep_ratio(settings: Settings, prompt_tokens: int) -> float:
    if settings.curve is None:
        return settings.keep_ratio
    lengths, ratios = zip(*settings.curve, strict=True)
    return float(np.interp(prompt_tokens, lengths, ratios))


def widened(ratio: float, mass: Mass) -> float:
    """At least the share of these tokens that holds most of their mass, and all of them if it is spread evenly."""
    if not mass.sum() > 0:
        return ratio
    shares = np.sort(mass[mass > 0])[::-1] / mass.sum()
    effective = np.exp(-(shares * np.log(shares)).sum()) / len(mass)
    nucleus = (int(np.searchsorted(np.cumsum(shares), _NUCLEUS)) + 1) / len(mass)
    return 1 if effective >= _WIDEST else max(ratio, min(nucleus, _WIDEST))


def kept_share(pinned: Mask, ratio: float, settings: Settings) -> float:
    """Pins are free and the ratio applies to the rest. A grid segment that touches a pin counts as pinned whole."""
    mandatory = int(pinned.sum())
    if not cuts_follow_text(settings):
        mandatory = tokens_touching(grid_cuts(len(pinned), segment_tokens(settings, len(pinned))), pinned)
    return min(1.0, (mandatory + ratio * (len(pinned) - mandatory) + 1) / len(pinned))
