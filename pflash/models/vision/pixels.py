"""From an image to the bytes and the positions that the native tower reads."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from PIL.Image import new as new_image

from pflash.models.vision.shape import VisionShape
from pflash.models.vision.sizing import Size
from pflash.runtime.devices import physical_cores

Bytes = NDArray[np.uint8]

_MOST_STRIPS, _LEAST_STRIP_SIDE = 16, 64
_THINNEST = 16  # Pillow may take the axes of a much thinner image in the other order


@cache
def _workers() -> tuple[int, ThreadPoolExecutor]:
    """They are kept, so that no image waits for cores to be counted or threads to start."""
    count = min(physical_cores(), _MOST_STRIPS)
    return count, ThreadPoolExecutor(count, "resizing")


def resized(image: Image, size: Size, resampling: Resampling) -> Bytes:
    """[line][pixel][colour], exactly as Pillow gives it. That resizes lines and then columns, on one thread; here each
    of the two steps is shared out in strips."""
    threads, pool = _workers()
    strips = min(threads, min(*image.size, *size) // _LEAST_STRIP_SIDE)
    if strips < 2 or image.height > _THINNEST * image.width or size == image.size:
        return np.asarray(image.resize(size, resampling))
    image.load()
    (width, height), result = size, np.empty((size[1], size[0], 3), np.uint8)

    def cuts(length: int) -> list[tuple[int, int]]:
        return list(pairwise(length * strip // strips for strip in range(strips + 1)))

    def lines(cut: tuple[int, int]) -> None:
        top, bottom = cut
        stretched.paste(image.crop((0, top, image.width, bottom)).resize((width, bottom - top), resampling), (0, top))

    def columns(cut: tuple[int, int]) -> None:
        left, right = cut
        strip = stretched.crop((left, 0, right, image.height))
        result[:, left:right] = np.asarray(strip.resize((right - left, height), resampling))

    stretched = image if width == image.width else new_image("RGB", (width, image.height), None)
    if stretched is not image:
        list(pool.map(lines, cuts(image.height)))
    list(pool.map(columns, cuts(width)))
    return result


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
