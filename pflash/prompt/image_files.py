"""From a file's bytes to an upright picture in RGB, within limits that are checked before it is decoded."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageStat

from pflash.errors import RequestError

MOST_BYTES, MOST_PIXELS, MOST_SIDE = 32 << 20, 8192 * 8192, 32_768

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"over the limit of {MOST_PIXELS:,} pixels, or of {MOST_SIDE:,} a side"
_MOST_READS = 200_000  # a file of the largest size takes a tenth of that, unless it is crafted to be slow
_MOST_SCANS, _BYTES_PER_FALSE_SCAN = 100, 1 << 15  # a JPEG has about ten, and a video after it seems to have more
_BLANK = 240  # of 255
_PIXELS_AT_ONCE = 1 << 22  # of work for which Pillow holds Python's lock
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our limit is lower than its own
# Pillow holds Python's lock while it allocates. Its usual blocks come from the heap and must be cleared, whereas one of
# this size is mapped, and costs nothing until it is filled.
Image.core.set_block_size(4 * MOST_PIXELS)  # type: ignore[attr-defined]


class ImageFile:
    """Only its header is read at first. Errors say what is wrong with it, and leave it to the caller to name it."""

    def __init__(self, data: bytes) -> None:
        # To open an animated PNG, some versions of Pillow fill a canvas.
        for header in re.finditer(rb"IHDR(.{8})", data, re.DOTALL) if b"acTL" in data else ():
            _check_size(*struct.unpack(">II", header[1]))
        with _explained():
            width, height = Image.open(file := _MeteredFile(data), formats=_FORMATS).size
        _check_size(width, height)
        self._data, self.pixels = data, width * height
        scans = data.count(b"\xff\xda", file.tell()) if data.startswith(b"\xff\xd8") else 0
        if scans > _MOST_SCANS + len(data) // _BYTES_PER_FALSE_SCAN:
            raise RequestError(f"is a JPEG with {scans:,} scans, and the limit is {_MOST_SCANS}")

    def decode(self) -> Image.Image:
        """Of an animation, the first frame."""
        with _explained():
            picture: Image.Image = Image.open(_MeteredFile(self._data), formats=_FORMATS)
            picture.load()
            turn = _turn_of(picture)
            picture = _in_rgb(_in_eight_bits(picture))
            return picture if turn is None else picture.transpose(turn)


class _MeteredFile(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise OSError("it has too many parts")
        return super().read(size)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise RequestError(f"is {_TOO_LARGE}") from None
    except MemoryError:
        raise RequestError("is too large for the memory that is free; scale it down") from None
    except Exception:  # Pillow fails in many ways on a damaged file
        raise RequestError("is damaged or cut short") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS or max(width, height) > MOST_SIDE:
        raise RequestError(f"has {width} x {height} pixels, which is {_TOO_LARGE}")


def _turn_of(picture: Image.Image) -> Image.Transpose | None:
    """Viewers show a picture whose EXIF data is damaged, too."""
    with suppress(Exception):
        return _TURNS.get(picture.getexif()[ExifTags.Base.Orientation])
    return None


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would turn all but the darkest of 16-bit greys into white."""
    if not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if (clear := picture.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear))
    return grey


def _in_rgb(picture: Image.Image) -> Image.Image:
    """On white, unless that would hide all of it, as it would a white logo."""
    if picture.has_transparency_data:
        picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        if not _is_opaque(picture):
            flat = Image.new("RGB", picture.size, "white")
            flat.paste(picture, mask=picture)
            if min(least for least, _ in ImageStat.Stat(flat).extrema) >= _BLANK:
                flat.paste("black", (0, 0, *flat.size))
                flat.paste(picture, mask=picture)
            return flat
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _is_opaque(picture: Image.Image) -> bool:
    (width, height), lines = picture.size, _PIXELS_AT_ONCE // picture.width
    strips = (picture.crop((0, top, width, min(top + lines, height))) for top in range(0, height, lines))
    return all(it.getchannel("A").getextrema() == (255, 255) for it in (strips if height > lines else [picture]))
