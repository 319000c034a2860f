"""The positions that the native tower gives an image's patches."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pflash.models.vision.shape import VisionShape
from pflash.models.vision.sizing import Size


@lru_cache(8)
def position_taps(shape: VisionShape, grid: Size, table_side: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each of a tile's patches, in the tower's order: the rows of the table that it gains, and their weights."""
    (across, down), merge = grid, shape.merge
    order = np.arange(across * down).reshape(down // merge, merge, across // merge, merge).swapaxes(1, 2).ravel()
    rows, columns = np.divmod(order, across)
    if shape.family.has_axis_tables:
        return np.stack([columns, table_side + rows], 1).astype(np.int32), np.ones((len(order), 2), np.float32)

    def neighbours(count: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The table is stretched over the grid, corner to corner."""
        places = np.linspace(0, table_side - 1, count)
        below = places.astype(np.int64)
        shares = places - below
        return np.stack([below, np.minimum(below + 1, table_side - 1)], 1), np.stack([1 - shares, shares], 1)

    (ys, y_shares), (xs, x_shares) = neighbours(down), neighbours(across)
    indices = ys[rows, :, None] * table_side + xs[columns, None]
    weights = y_shares[rows, :, None] * x_shares[columns, None]
    return indices.reshape(-1, 4).astype(np.int32), weights.reshape(-1, 4).astype(np.float32)
