"""How much of a prompt is kept."""

import numpy as np

from pflash.config.settings import Settings
from pflash.prompt.pins import Mask
from pflash.selection.segments import cuts_follow_text, grid_cuts, segment_tokens, tokens_touching

VAGUE_WIDENING = 1.5


def keep_ratio(settings: Settings, prompt_tokens: int) -> float:
    if settings.curve is None:
        return settings.keep_ratio
    lengths, ratios = zip(*settings.curve, strict=True)
    return float(np.interp(prompt_tokens, lengths, ratios))


def kept_share(pinned: Mask, ratio: float, settings: Settings) -> float:
    """Pins are free and the ratio applies to the rest. A grid segment that touches a pin counts as pinned whole."""
    mandatory = int(pinned.sum())
    if not cuts_follow_text(settings):
        mandatory = tokens_touching(grid_cuts(len(pinned), segment_tokens(settings, len(pinned))), pinned)
    return min(1.0, (mandatory + ratio * (len(pinned) - mandatory) + 1) / len(pinned))
