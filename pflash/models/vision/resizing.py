"""Resizes a picture's width and then its height, each to the very pixels that Pillow gives, but on several threads."""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from pflash import _native
from pflash.models.vision.sizing import Size
from pflash.runtime.devices import physical_cores

Bytes = NDArray[np.uint8]
_Reals = NDArray[np.float64]

_MOST_THREADS, _LEAST_SIDE = 8, 128
_STRIP_PIXELS = 1 << 22  # they are copied under Python's lock
_THINNEST = 16  # a much thinner image is cheaper to resize in the other order
# Each filter's reach, and its weight at a distance within that.
_FILTERS: dict[Resampling, tuple[int, Callable[[_Reals], _Reals]]] = {
    Resampling.BILINEAR: (1, lambda x: 1 - x),
    Resampling.BICUBIC: (2, lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) / -2)),
    Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


@cache
def _threads() -> int:
    return min(physical_cores(), _MOST_THREADS)


def resized(image: Image, size: Size, resampling: Resampling) -> Bytes:
    """[line][pixel][colour]. A large image goes in strips, so that it is never copied whole."""
    if min(*image.size, *size) < _LEAST_SIDE or image.height > _THINNEST * image.width or size == image.size:
        return np.asarray(image if size == image.size else image.resize(size, resampling))
    (width, height), result = size, np.empty((size[1], size[0], 3), np.uint8)
    across, (firsts, weights) = _taps(image.width, width, resampling), _taps(image.height, height, resampling)
    strips = 1 + image.width * image.height // _STRIP_PIXELS
    for begin, end in pairwise(height * at // strips for at in range(strips + 1)):
        top, bottom = int(firsts[begin]), int(firsts[end - 1]) + weights.shape[1]
        lines = np.asarray(image.crop((0, top, image.width, bottom)) if bottom - top < image.height else image)
        if width != image.width:
            _native.resample(lines, *across, lines := np.empty((len(lines), width, 3), np.uint8), _threads())
        old, new = (each.reshape(1, -1, 3 * width) for each in (lines, result[begin:end]))
        _native.resample(old, firsts[begin:end] - top, weights[begin:end], new, _threads())
    return result


@lru_cache(8)
def _taps(old: int, new: int, resampling: Resampling) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each new place, the first old one that it reads, and the weights from there on."""
    (reach, weight_at), scale = _FILTERS[resampling], old / new
    stretch, centres = max(1.0, scale), (np.arange(new) + 0.5) * scale
    count = min(old, int(np.ceil(2 * reach * stretch)))
    firsts = np.clip((centres - reach * stretch + 0.5).astype(np.int32), 0, old - count)
    distances = np.abs(firsts[:, None] + np.arange(count) - centres[:, None] + 0.5) * (1 / stretch)
    weights = np.where(distances < reach, weight_at(distances), 0)
    weights = weights / weights.cumsum(1)[:, -1:] * (1 << _native.RESAMPLE_BITS)
    return firsts, (weights + np.copysign(0.5, weights)).astype(np.int32)
