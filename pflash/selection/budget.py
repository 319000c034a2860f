"""How much of a prompt is kept."""

import numpy as np

from pflash.config.settings import Settings
from pflash.prompt.pins import Mask
from pflash.selection.segments import grid_cuts


def keep_ratio(settings: Settings, prompt_tokens: int) -> float:
    if settings.curve is None:
        return settings.keep_ratio
    lengths, ratios = zip(*settings.curve, strict=True)
    return float(np.interp(prompt_tokens, lengths, ratios))


def segment_tokens(settings: Settings, length: int) -> int:
    return settings.segment_tokens or (128 if length < 500 else 512 if length < 3000 else 1024)


def cuts_follow_text(settings: Settings) -> bool:
    return settings.self_configured and settings.segments == "auto"


def kept_share(pinned: Mask, ratio: float, settings: Settings) -> float:
    """Pins are free and the ratio applies to the rest. On a grid, a segment that touches a pin is pinned whole."""
    mandatory = int(pinned.sum())
    if not cuts_follow_text(settings):
        cuts = grid_cuts(len(pinned), segment_tokens(settings, len(pinned)))
        mandatory = int(np.diff(cuts)[np.logical_or.reduceat(pinned, cuts[:-1])].sum())
    return min(1.0, (mandatory + ratio * (len(pinned) - mandatory) + 1) / len(pinned))
