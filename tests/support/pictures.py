"""Image files, good and bad, and the parts of messages that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(seed, width=64, height=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png_claiming(width, height, *chunks):
    """It has the pixels of a few rows."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    rows = png_chunk(b"IDAT", zlib.compress(bytes(100_000))[:-8])
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + rows


def bad_files():
    """By name, each with a pattern for the error."""
    whole = {kind: saved(noise(0, 200, 200), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")}
    files = {f"half a {kind}": (data[: len(data) // 2], "damaged or cut short") for kind, data in whole.items()}
    frame = png_chunk(b"fcTL", struct.pack(">IIIIIHHBB", 0, 30_000, 30_000, 0, 0, 1, 1, 1, 0))
    sizes = whole["JPEG"].index(b"\xff\xc0") + 5
    progressive = saved(noise(0), "JPEG", progressive=True)[:-2]
    return files | {
        "a huge PNG": (png_claiming(30_000, 30_000), "over the limit of 67,108,864 pixels"),
        "a PNG just over": (png_claiming(8193, 8192), "8193 x 8192 pixels"),
        "a thin PNG": (png_claiming(1, 10**6), "32,768 a side"),
        "a huge animation": (
            png_claiming(30_000, 30_000, png_chunk(b"acTL", struct.pack(">II", 1, 0)), frame),
            "limit",
        ),
        "a huge JPEG": (whole["JPEG"][:sizes] + b"\xea\x60\xea\x60" + whole["JPEG"][sizes + 4 :], "over the limit"),
        "a huge GIF": (whole["GIF"][:6] + b"\xff\xff\xff\xff" + whole["GIF"][10:], "over the limit"),
        "countless scans": (progressive + progressive[progressive.rindex(b"\xff\xda") :] * 120, "scans"),
        "countless parts": (b"\xff\xd8\xff\xe0\x00\x02" + bytes(300_000), "damaged"),
        "a sound": (b"RIFF\x24\x00\x00\x00WAVEfmt " + bytes(40), "damaged"),
        "a page": (b"<html><body>Not found</body></html>", "not a PNG, JPEG, WebP or GIF"),
        "a bitmap": (saved(noise(0), "BMP"), "not a PNG, JPEG, WebP or GIF"),
    }


def in_base64(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def image_part(file, label="image/png"):
    """Of a picture, a file's bytes, or any text in place of its URL."""
    url = file if isinstance(file, str) else f"data:{label};base64,{in_base64(file)}"
    return {"type": "image_url", "image_url": {"url": url}}


def image_block(file, label="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": label, "data": in_base64(file)}}


def user_says(*parts):
    return {"role": "user", "content": [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts]}
