"""Every mode that OpenCV has gives its results."""

import re

import cv2
import numpy as np
import pytest

from opkernels import cvt_color
from opkernels._core import dtypes
from opkernels._kernels.pixels.frame import Frame
from opkernels.cvt_color.modes import CODES as KNOWN_CODES
from opkernels.cvt_color.modes import MODES

CODES = {name.upper(): getattr(cv2, name) for name in dir(cv2) if name.startswith("COLOR_")}
SHARED = [mode for mode in MODES if f"COLOR_{mode}" in CODES]
DISTINCT = list({CODES[f"COLOR_{mode}"]: mode for mode in SHARED}.values())
# test_spaces.py holds Lab, Luv and Oklab to their definitions, which OpenCV only approximates.
PLAIN = [mode for mode in SHARED if not re.search("LAB|LUV", mode)]
DEEP = [mode for mode in DISTINCT if all("uint16" in fmt.dtypes for fmt in MODES[mode])]
FLOATS = [mode for mode in DISTINCT if all("float32" in fmt.dtypes for fmt in MODES[mode])]


def noise(rng, mode, dtype):
    shape = Frame(MODES[mode][0], dtypes.of(dtype), None, 50, 166).whole().shape
    if dtype == "float32":
        return rng.random(shape, np.float32)
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def both(src, mode, device):
    ours = cvt_color.op(src, cvt_color.Param(mode), device)
    theirs = cv2.cvtColor(src, CODES[f"COLOR_{mode}"])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return ours, theirs


def all_triples():
    """(4096, 4096, 3). The last two channels are the same over each 2×2."""
    y, x = np.indices((4096, 4096), np.uint16)
    first = (y // 2 % 8 * 8 + x // 2 % 8) * 4 + y % 2 * 2 + x % 2
    return np.stack([first, y // 16, x // 16], -1).astype(np.uint8)


def test_the_image_of_all_triples_has_them_all():
    packed = all_triples().astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)
    assert (np.bincount(packed.ravel()) == 1).all()


@pytest.mark.sample(cpu={"mode": PLAIN[::17]}, opencl={"mode": PLAIN[4::23]})
@pytest.mark.parametrize("mode", PLAIN)
def test_the_same_bytes(any_device, rng, mode):
    ours, theirs = both(src := noise(rng, mode, "uint8"), mode, any_device)
    assert np.array_equal(ours, cvt_color.op(src, cvt_color.Param(mode), "reference"))
    difference = np.abs(ours.astype(int) - theirs)
    if hue := re.search("2HLS(_FULL)?", mode):  # A hue just short of a full turn is next to 0.
        difference[..., 0] = np.minimum(difference, (256 if hue[1] else 180) - difference)[..., 0]
    in_floats = re.search("HLS|HSV2", mode)  # OpenCV computes these in float32.
    assert difference.max() <= bool(in_floats)


@pytest.mark.sample(cpu={"mode": DEEP[::13]}, opencl={"mode": DEEP[7::17]})
@pytest.mark.parametrize("mode", DEEP)
def test_uint16(any_device, rng, mode):
    assert np.array_equal(*both(noise(rng, mode, "uint16"), mode, any_device))


@pytest.mark.sample(
    cpu={"mode": ["RGB2GRAY", "YUV2RGB", "BGR2HSV"]}, opencl={"mode": ["BGR2YUV", "HLS2RGB"]}
)
@pytest.mark.parametrize("mode", [mode for mode in FLOATS if mode in PLAIN])
def test_floats(any_device, rng, mode):
    src, to_hue, from_hue = noise(rng, mode, "float32"), "2H" in mode, mode.startswith("H")
    ours, theirs = both(src * np.float32([360, 1, 1]) if from_hue else src, mode, any_device)
    if to_hue:  # OpenCV adds 1.2e-7 to each divisor, which may be as small as 0.005 here.
        ours, theirs = ours / (360, 1, 1), theirs / (360, 1, 1)
    np.testing.assert_allclose(ours, theirs, atol=3e-5 if to_hue else 2e-6 if from_hue else 5e-7)


def test_only_vng_is_missing():
    missing = {code for name, code in CODES.items() if "MAX" not in name} - set(KNOWN_CODES)
    assert missing == {code for name, code in CODES.items() if name.endswith("VNG")}
    with pytest.raises(ValueError, match="VNG demosaicing"):
        cvt_color.Param(cv2.COLOR_BayerBG2BGR_VNG)


def test_megengines_names():
    assert cvt_color.Param("BT601_YUV2BGR_YU12").mode == "YUV2BGR_I420"


def test_bayer_names_start_at_the_top_left(any_device):
    mosaic = np.tile(np.uint8([[200, 0], [0, 0]]), (3, 4))
    for param in (
        cvt_color.Param(source="bayer_rggb8", target="rgb24"),
        cvt_color.Param("BayerBG2RGB"),
    ):
        assert (cvt_color.op(mosaic, param, any_device) == (200, 0, 0)).all()


def test_black_has_no_hue(any_device):
    black = np.zeros((1, 1, 3), np.float32)
    assert not cvt_color.op(black, cvt_color.Param("BGR2HSV"), any_device).any()


@pytest.mark.parametrize(
    "mode", ["YUV2RGB_NV12", "YUV2RGB", "YCRCB2RGB", "RGB2GRAY", "RGB2YCRCB", "BGR2HSV"]
)
@pytest.mark.sample(cpu={"mode": ["YUV2RGB_NV12", "RGB2GRAY"]}, opencl={"mode": ["YUV2RGB_NV12"]})
def test_all_triples(device, mode):
    src = all_triples()
    if mode.endswith("NV12"):
        src = np.concatenate([src[..., 0], src[::2, ::2, 1:].reshape(2048, 4096)])
    assert np.array_equal(
        cvt_color.op(src, cvt_color.Param(mode), device), cv2.cvtColor(src, CODES[f"COLOR_{mode}"])
    )


def test_all_of_opencvs_spellings_mean_the_same():
    accepted = 0
    for name, code in CODES.items():
        try:
            mode = cvt_color.Param(name.lower()).mode
        except ValueError:
            assert code not in [CODES[f"COLOR_{mode}"] for mode in SHARED], name
            continue
        assert CODES[f"COLOR_{mode}"] == code, name
        accepted += 1
    assert accepted > len(SHARED) > 80
