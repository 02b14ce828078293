"""Each output of a filter is as accurate as a direct sum of its window, whatever computes it."""

import numpy as np
import pytest
import scipy.ndimage

from opkernels import ndimage
from opkernels._core import dtypes
from opkernels._kernels.filter import OPERATOR, Param, Pass, Settings
from tests.filter.tiles import check_fft_tile

RNG = np.random.default_rng(0)
NOISE, SHAPE = RNG.standard_normal((90, 130)), (90, 130)


def with_one(x, value):
    x = x.copy()
    x[40, 50] = value
    return x


IMAGES = {
    "a point on black": with_one(np.zeros(SHAPE), 1),
    "a star": with_one(np.ones(SHAPE), 1e30),
    "a whole star": with_one(np.rint(NOISE), 2**50),
    "a fade": NOISE * np.geomspace(1e-30, 1, SHAPE[1]),
    "a flat field": np.full(SHAPE, 0.1),
    "NaN": with_one(NOISE, np.nan),
    "Inf": with_one(NOISE, np.inf),
    "whole numbers": np.rint(99 * NOISE),
}
WEIGHTS = {"ones": np.ones((13, 9)), "random": RNG.standard_normal((13, 9))}


@pytest.mark.sample(opencl={"dtype": ["float32"]})
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_fft_is_guarded(device, weights, dtype):
    weights = WEIGHTS[weights]
    only = Pass((0, 1), weights.shape, ((6, 6), (4, 4)), "symmetric", weights.tobytes())
    plan = OPERATOR.plan(
        SHAPE, dtype, Param([only], Settings(dtypes.of(dtype))), device, "filter_fft"
    )
    for name, image in IMAGES.items():
        x = image.astype(dtype)
        result, exact = plan(x), scipy.ndimage.correlate(x.astype(float), weights)
        magnitude, finite = (
            scipy.ndimage.correlate(np.abs(x, dtype=float), np.abs(weights)),
            np.isfinite(exact),
        )
        np.testing.assert_array_equal(result[~finite], exact[~finite], name)
        assert (np.abs(result[finite] - exact[finite]) <= 1e-5 * magnitude[finite]).all(), name
        if not (weights % 1).any() and not (np.nan_to_num(x, nan=0.5, posinf=0.5) % 1).any():
            held = magnitude < 2**24
            np.testing.assert_array_equal(result[held], exact[held], name)


@pytest.mark.sample(opencl={"dtype": ["float32"]})
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fft_tiles_of_each_size(device, dtype, monkeypatch):
    for levels in range(10, 22):
        check_fft_tile(device, dtype, levels, monkeypatch)


@pytest.mark.parametrize("size", [3, 25])
@pytest.mark.parametrize("value", [1e30, np.nan, -3.4e38])
def test_a_box_keeps_an_outlier_to_its_own_windows(any_device, size, value):
    x = np.ones(SHAPE, np.float32)
    x[40:43, 50:53] = value
    result = ndimage.uniform_filter(x, size, device=any_device)
    reached = scipy.ndimage.maximum_filter(x != 1, size)
    assert (result[~reached] == 1).all()
    np.testing.assert_allclose(result[41, 51], 1 + (value - 1) * 9 / size**2, rtol=1e-5)


def test_threads_do_not_change_a_box(threads, rng):
    x, results = rng.standard_normal((700, 900)), []
    for count in (1, 3):
        threads(count)
        results.append(ndimage.uniform_filter(x, 33))
    assert np.array_equal(*results)
