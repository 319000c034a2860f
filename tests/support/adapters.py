"""An adapter of random weights."""

import numpy as np

from pflash.models.encoder.adapter import Factors


def seeded_adapter(model, rank=4):
    chance = np.random.default_rng(0)
    return {
        name: Factors(*(0.2 * chance.standard_normal(size, np.float32) for size in ((rows, rank), (rank, columns))))
        for name, (rows, columns) in model.shape.block_matrices().items()
    }
