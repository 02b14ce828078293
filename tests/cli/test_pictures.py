"""Every kind of picture is read as its 8-bit twin, or refused with the cause."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from opkernels.cli.files import read_picture

GRAY = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)
WIDE, RGB = GRAY.astype(np.uint16) * 257, np.dstack([GRAY] * 3)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (WIDE, {"byteorder": ">"}),
        (~WIDE, {"photometric": "miniswhite"}),
        (~GRAY, {"photometric": "miniswhite"}),
        (np.dstack([WIDE] * 3), {}),
        (np.rot90(GRAY), {"extratags": [(274, "H", 1, 6)]}),
        (np.rot90(WIDE), {"extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_tiffs(tmp_path, samples, options, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", samples, compression=compression, **options)
    assert np.array_equal(read_picture(path), RGB)


def test_a_12_bit_tiff(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.frombuffer(b"\xff\xf8\x00\0", "<u2")[None])
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)
    assert read_picture(path)[..., 0].tolist() == [[255, 128]]


def test_16_bit_png_and_pgm(tmp_path):
    Image.fromarray(WIDE).save(tmp_path / "a.png")
    (tmp_path / "a.pgm").write_bytes(b"P5 8 6 65535\n" + WIDE.astype(">u2").tobytes())
    for name in "a.png", "a.pgm":
        assert np.array_equal(read_picture(tmp_path / name), RGB)


def write_pages(path, *pages):
    with tifffile.TiffWriter(path) as tiff:
        for samples, options in pages:
            tiff.write(samples, **options)
    return path


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("main", [RGB, WIDE])
def test_a_thumbnail_is_skipped(tmp_path, main, order):
    pages = [(main, {}), (RGB[::2, ::2], {"subfiletype": 1})][::order]
    assert np.array_equal(read_picture(write_pages(tmp_path / "a.tif", *pages)), RGB)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ([(RGB, {}), (RGB, {})], "holds 2 pictures"),
        ([(RGB[::2], {"subfiletype": 1, "subifds": 1}), (RGB, {})], "only its thumbnail"),
        ([(GRAY.astype(np.int8), {})], "signed 8-bit"),
        ([(WIDE.astype(np.int16), {})], "signed 16-bit"),
        ([(GRAY.astype(np.float32), {})], "32-bit samples"),
        ([(np.stack([WIDE] * 3), {"photometric": "rgb", "planarconfig": 2})], "separate planes"),
        ([(GRAY.astype(np.complex64), {})], "its type of sample"),
    ],
)
def test_what_pillow_would_misread_is_refused(tmp_path, pages, message):
    with pytest.raises(ValueError, match=message):
        read_picture(write_pages(tmp_path / "a.tif", *pages))


def test_a_video_is_named(tmp_path):
    (path := tmp_path / "clip.y4m").write_bytes(b"YUV4MPEG2 W2 H2\nFRAME\n123456")
    with pytest.raises(ValueError, match="as a picture: it is a YUV4MPEG2 video"):
        read_picture(path)
