"""OpenCV's four filters are within 1 of its own bytes."""

import cv2
import numpy as np
import pytest

import opkernels
from opkernels import functional
from opkernels._core.dtypes import UINT8
from opkernels._kernels.filter import OPERATOR, Param, Pass, Settings

RNG = np.random.default_rng(0)
DENSE, LINE = RNG.random((4, 5), np.float32) / 10, np.float32([-1, 0.3, 2, 0.5, -0.7])
CALLS = [
    ("filter2d", "filter2D", (-1, DENSE), {"anchor": (0, 3), "delta": 2.5}),
    ("filter2d", "filter2D", (cv2.CV_32F, np.ones((21, 21)) / 441), {}),
    ("sep_filter2d", "sepFilter2D", (-1, LINE, LINE[:3]), {"borderType": cv2.BORDER_CONSTANT}),
    ("gaussian_blur", "GaussianBlur", ((5, 3), 0), {}),
    ("gaussian_blur", "GaussianBlur", ((9, 13), 0), {"borderType": cv2.BORDER_REFLECT}),
    ("gaussian_blur", "GaussianBlur", ((0, 0), 1.7), {"sigmaY": 4}),
    ("blur", "blur", ((3, 3),), {"borderType": cv2.BORDER_REPLICATE}),
    ("blur", "blur", ((40, 23),), {"anchor": (3, 20)}),
]


@pytest.mark.sample(opencl={"dtype": ["uint8"]})
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize(("ours", "theirs", "args", "settings"), CALLS)
def test_against_opencv(any_device, photo, dtype, ours, theirs, args, settings):
    scale = {"uint16": 257, "int16": -100}.get(dtype, 1)
    colour = (photo[100:190, 200:301].astype(int) * scale).astype(dtype)
    for x in colour, colour[..., :1], colour[:2, :3]:
        exact = getattr(cv2, theirs)(x, *args, **settings)
        result = getattr(functional, ours)(x, *args, **settings, device=any_device)
        assert (result.shape, result.dtype) == (exact.shape, exact.dtype)
        tolerance = 1e-3 * abs(scale) if exact.dtype == np.float32 else 1
        np.testing.assert_allclose(result.astype(float), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("taps", [3, 5, 7, 9, 11, 31, 75])
def test_a_gaussian_of_noise_has_opencvs_weights(rng, taps):
    x = rng.integers(0, 2, (100, 120), np.uint8) * np.uint8(255)
    difference = functional.gaussian_blur(x, (taps, taps), 0) - cv2.GaussianBlur(
        x, (taps, taps), 0
    ).astype(int)
    assert np.abs(difference).max() <= 1
    assert np.mean(difference != 0) < 0.01


@pytest.mark.parametrize("side", range(1, 17))
def test_every_mean_of_bytes_is_the_nearest(side):
    """The CPU divides these by a multiplication in 16 bits."""
    x = np.arange(256 * side, dtype=np.uint16).repeat(side).reshape(1, -1) // side
    x = np.minimum(x + (np.arange(side)[:, None] < 1 + np.arange(x.size) % side), 255).astype(
        np.uint8
    )
    exact = cv2.blur(x.astype(float), (side, side))
    assert np.abs(functional.blur(x, (side, side)) - exact).max() <= 0.5 + 1e-9


def test_dst_and_device_arrays(any_device, photo):
    exact, x = cv2.blur(photo, (5, 5)), opkernels.to_device(photo.copy(), any_device)
    assert functional.blur(x, (5, 5), x) is x
    assert np.array_equal(opkernels.to_host(x), exact)
    unfit = np.zeros((2, 2), np.uint8)
    assert np.array_equal(functional.blur(photo, (5, 5), unfit), exact)
    assert not unfit.any()


def test_a_separable_filter_needs_no_full_size_temporary(device):
    passes = [Pass((axis,), (15,), ((7, 7),), "reflect", np.ones(15).tobytes()) for axis in (0, 1)]
    plan = OPERATOR.plan((2000, 2000, 3), "uint8", Param(passes, Settings(UINT8)), device, None)
    assert plan.workspace < 2000 * 2000 // 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: functional.gaussian_blur(x, (4, 3), 1), "must be odd"),
        (lambda x: functional.gaussian_blur(x, (0, 0), 0), "or 0 with a positive sigma"),
        (lambda x: functional.gaussian_blur(x, (0, 0), 1e12), "at most"),
        (lambda x: functional.blur(x, (0, 3)), "ksize must be at least 1"),
        (lambda x: functional.blur(x, (3, 3), anchor=(3, 0)), "anchor must lie inside the 3×3"),
        (lambda x: functional.blur(x, (3, 3), borderType=5), "BORDER_TRANSPARENT"),
        (lambda x: functional.blur(x[None, None], (3, 3)), r"\(H, W\) or \(H, W, C\)"),
        (lambda x: functional.filter2d(x, 40, x), "ddepth must be"),
        (lambda x: functional.sep_filter2d(x, -1, x, x[0]), "one row or one column"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((4, 4), np.uint8))
