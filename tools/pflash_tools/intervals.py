"""Bootstrap intervals."""

from collections.abc import Sequence

import numpy as np

_RESAMPLES = 10_000


def paired_interval(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """The mean difference, and its 95% interval from resampling the pairs."""
    differences = np.subtract(ours, theirs, dtype=np.float64)
    values, counts = np.unique(differences, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(differences), counts / len(differences), _RESAMPLES)
    return [float(differences.mean()), *np.percentile(draws @ values / len(differences), [2.5, 97.5]).tolist()]
