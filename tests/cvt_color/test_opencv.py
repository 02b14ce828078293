"""Every mode that OpenCV has gives its results."""

import cv2
import numpy as np
import pytest

from opkernels import cvt_color
from opkernels._core import dtypes
from opkernels._kernels.pixels.frame import Frame
from opkernels.cvt_color.modes import MODES

CODES = {name.upper(): getattr(cv2, name) for name in dir(cv2) if name.startswith("COLOR_")}
SHARED = [mode for mode in MODES if f"COLOR_{mode}" in CODES]


def all_triples():
    """(4096, 4096, 3). The last two channels are the same over each 2×2."""
    y, x = np.indices((4096, 4096), np.uint16)
    first = (y // 2 % 8 * 8 + x // 2 % 8) * 4 + y % 2 * 2 + x % 2
    return np.stack([first, y // 16, x // 16], -1).astype(np.uint8)


def test_the_image_of_all_triples_has_them_all():
    packed = all_triples().astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)
    assert (np.bincount(packed.ravel()) == 1).all()


@pytest.mark.sample(cpu={"mode": SHARED[::9]}, opencl={"mode": SHARED[4::9]})
@pytest.mark.parametrize("mode", SHARED)
def test_the_same_bytes(any_device, rng, mode):
    shape = Frame(MODES[mode][0], dtypes.of(np.uint8), None, 50, 166).whole().shape
    src = rng.integers(0, 256, shape, np.uint8)
    assert np.array_equal(
        cvt_color.op(src, cvt_color.Param(mode), any_device),
        cv2.cvtColor(src, CODES[f"COLOR_{mode}"]),
    )


@pytest.mark.sample(cpu={"mode": ["RGB2GRAY", "YUV2RGB"]}, opencl={"mode": ["RGB2GRAY", "BGR2YUV"]})
@pytest.mark.parametrize(
    "mode", ["RGB2GRAY", "BGR2YUV", "RGB2YCRCB", "YUV2RGB", "YCRCB2BGR", "GRAY2BGRA", "RGBA2BGR"]
)
def test_floats(any_device, rng, mode):
    src = rng.random(Frame(MODES[mode][0], dtypes.of("f"), None, 9, 43).whole().shape, np.float32)
    expected = cv2.cvtColor(src, CODES[f"COLOR_{mode}"])
    np.testing.assert_allclose(
        cvt_color.op(src, cvt_color.Param(mode), any_device), expected, atol=5e-7
    )


@pytest.mark.parametrize("mode", ["YUV2RGB_NV12", "YUV2RGB", "YCRCB2RGB", "RGB2GRAY", "RGB2YCRCB"])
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
