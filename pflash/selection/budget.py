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


def kept_share(pinned: Mask, ratio: float, grid_size: int) -> float:
    """Pins are free, and so is the rest of each grid chunk that they touch; the ratio applies to what is left."""
    cuts = grid_cuts(len(pinned), grid_size)
    mandatory = int(np.diff(cuts)[np.logical_or.reduceat(pinned, cuts[:-1])].sum())
    return min(1.0, (mandatory + ratio * (len(pinned) - mandatory) + 1) / len(pinned))
