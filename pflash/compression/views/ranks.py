"""Orders in which a ceiling takes units, where their own scores are no good guide."""

import math

import numpy as np

from pflash.compression.selection.scores import Mass
from pflash.compression.views.layout import Positions

_REACHES = (0.125, 0.25, 0.5)  # of the budget, to either side


def evenly(count: int) -> Mass:
    """Multiples of the golden ratio: however many of the best are taken, they are spread over the whole text."""
    return np.arange(count, dtype=np.float64) * ((math.sqrt(5) - 1) / 2) % 1


def by_topic(tokens: Positions, density: Mass, nearness: Mass, budget: int) -> Mass:
    """A topic fills a long stretch, most of which shares no word with the request. So each unit is rated by its
    surroundings, which also makes gaps few, and their markers cheap."""
    edges = np.append(0, np.cumsum(tokens))
    middles, total = (edges[:-1] + edges[1:]) / 2, np.zeros(len(tokens))

    def sum_around(values: Mass) -> Mass:
        sums, reaches = np.append(0, np.cumsum(values * tokens)), budget * np.array(_REACHES)[:, None]
        return np.asarray(
            (np.interp(middles + reaches, edges, sums) - np.interp(middles - reaches, edges, sums)).sum(0)
        )

    for values in (np.sqrt(density), nearness):
        means = sum_around(values) / np.maximum(sum_around(np.ones(len(tokens))), 1)
        total += (means - means.min()) / (means.std() + 1e-12)
    return total
