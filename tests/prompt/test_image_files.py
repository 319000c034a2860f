"""A picture comes out as a viewer shows it, however it was saved."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from pflash.errors import RequestError
from pflash.prompt.image_files import ImageFile
from support.pictures import noise, saved

RED, BLUE, WHITE = (200, 30, 30), (20, 40, 220), (255, 255, 255)


def halves(left, right, mode="RGB"):
    picture = Image.new(mode, (64, 32), right)
    picture.paste(left, (0, 0, 32, 32))
    return picture


def read(picture, kind="PNG", **options):
    decoded = ImageFile(saved(picture, kind, **options)).decode()
    assert decoded.mode == "RGB"
    return decoded


def colours(picture):
    return pytest.approx([*picture.getpixel((8, 16)), *picture.getpixel((56, 16))], abs=3)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGB", "MPO", {"save_all": True, "append_images": [noise(0)]}),
        ("RGB", "WEBP", {"quality": 95}),
        *(("RGB", kind, {"save_all": True, "append_images": [noise(0, 64, 32)]}) for kind in ("PNG", "GIF", "WEBP")),
    ],
)
def test_colours(mode, kind, options):
    picture = halves(RED, BLUE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert colours(read(picture, kind, **options)) == [*RED, *BLUE]


def test_greys():
    for kind in ("PNG", "JPEG"):
        assert colours(read(halves(40, 180, "L"), kind)) == [40] * 3 + [180] * 3
    assert colours(read(halves(0, 1, "1"))) == [0] * 3 + [255] * 3
    deep = Image.fromarray(np.asarray(halves(40, 180, "L")).astype(np.uint16) * 257)
    assert colours(read(deep)) == [40] * 3 + [180] * 3
    assert colours(read(deep, transparency=40 * 257)) == [*WHITE] + [180] * 3


def test_what_is_transparent_is_white_unless_the_rest_is_too():
    for kind in ("PNG", "WEBP", "GIF"):
        assert colours(read(halves((*RED, 255), (0, 0, 0, 0), "RGBA"), kind, lossless=True)) == [*RED, *WHITE]
    assert colours(read(halves((0, 128), (0, 0), "LA"))) == [127] * 3 + [*WHITE]
    assert colours(read(halves(RED, BLUE), transparency=BLUE)) == [*RED, *WHITE]
    assert colours(read(halves((*WHITE, 255), (0, 0, 0, 0), "RGBA"))) == [*WHITE, 0, 0, 0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        noise(0, 24, 16).save(path := tmp_path / "photo", kind, exif=exif)
        with Image.open(path) as opened:
            wanted = ImageOps.exif_transpose(opened)
        assert wanted.size == ((16, 24) if orientation > 4 else (24, 16))
        assert np.array_equal(ImageFile(path.read_bytes()).decode(), wanted)


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_exif_data_and_a_video_after_the_picture_do_no_harm():
    for kind in ("JPEG", "PNG"):
        assert colours(read(halves(RED, BLUE), kind, exif=b"Exif\0\0nonsense")) == [*RED, *BLUE]
    motion_photo = saved(halves(RED, BLUE), "JPEG") + np.random.default_rng(0).bytes(12 << 20)
    assert colours(ImageFile(motion_photo).decode()) == [*RED, *BLUE]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_with_bytes_changed_is_read_or_refused_and_one_cut_short_is_refused(kind):
    whole, random = saved(noise(1, 40, 40), kind), np.random.default_rng(0)
    for _ in range(60):
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(0, 200, 2)] = random.integers(0, 256, 2)
        try:
            assert ImageFile(data.tobytes()).decode().mode == "RGB"
        except RequestError as error:
            assert "damaged" in str(error) or "limit" in str(error)
        with pytest.raises(RequestError, match="cut short"):
            ImageFile(whole[: random.integers(4, len(whole) - 40)]).decode()
