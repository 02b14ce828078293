"""Under another library's name, each output of a filter is as accurate as a direct sum."""

import os

import numpy as np
import pytest
import scipy.signal
import skimage.data

from opkernels import conv2d, conv_direct, conv_fft, functional, testing
from opkernels._kernels.conv.param import GuardedParam

ALL = bool(os.environ.get("OPKERNELS_TEST_ALL"))


def filters(size, rng):
    y, x = np.mgrid[:size, :size] - size // 2
    squared = (x * x + y * y) / (size / 6) ** 2
    gaussian, difference = np.exp(-squared / 2), np.zeros((size, size))
    difference[1, 2:4] = 1.37, -1.37
    laplacian, random = (squared - 2) * gaussian, rng.standard_normal((size, size))
    return np.float32([
        np.full((size, size), size**-2), gaussian, np.maximum(difference, 0), difference, random,
        laplacian - laplacian.mean(), np.cos(0.7 * x + 0.3 * y), np.sign(random) * 0.3,
    ])  # fmt: skip


def images(side, pattern, rng):
    """Each has a bright structure on a floor that fades through the guard's threshold."""
    y, x = np.mgrid[:side, :side]
    match = np.zeros((side, side))
    match[5 : 5 + len(pattern), 9 : 9 + len(pattern)] = np.sign(pattern)
    left = x % 64 < 40
    bright = [
        left, y % 50 < 9, (x == 17) & (y == 40), rng.random(x.shape) < 0.002, match,
        left * np.cos(0.7 * x + 0.3 * y), left * ((x + y) % 2), left * rng.standard_normal(x.shape),
        skimage.data.astronaut()[100 : 100 + side, 200 : 200 + side, 1] / 255,
    ]  # fmt: skip
    floor = np.geomspace(0.3, 1e-4, side)[y] * (y < side - 12)
    return np.float32([np.where(each, each, floor) * rng.uniform(100, 200) for each in bright])


def exact_and_magnitude(x, param):
    plain, sizes = (
        conv2d.Param(w, padding=param.padding, groups=param.groups, layout=param.layout)
        for w in (param.weight, abs(param.weight))
    )
    x = x.astype(float)
    return conv2d.op(x, plain, "reference"), conv2d.op(abs(x), sizes, "reference")


def assert_as_a_direct_sum(result, exact, magnitude):
    excess = abs(result - exact) - 1e-5 * magnitude
    assert excess.max() <= 0, np.unravel_index(excess.argmax(), excess.shape)


def fft_kernels(device):
    """On OpenCL, the first and the last kernel are of different schedules."""
    kernels = [k for k in testing.kernels(device, "conv") if k.name.startswith("fft")]
    return [k.name for k in (kernels if ALL or device == "cuda" else [kernels[0], kernels[-1]])]


def results(x, param, device):
    return [conv_fft.plan(x.shape, "f", param, device, kernel=k)(x) for k in fft_kernels(device)]


@pytest.mark.parametrize("size", [7, 15, 37] if ALL else [13])
def test_adversarial_images_and_filters(device, rng, size):
    weight = filters(size, rng)
    x = images(150, weight[-1], rng)[:, None]
    param = GuardedParam(weight[:, None], padding="same")
    wanted = exact_and_magnitude(x, param)
    for result in results(x, param, device):
        assert_as_a_direct_sum(result, *wanted)
    unguarded = conv_fft.op(x, conv_fft.Param(param.weight, padding="same"), device)
    with pytest.raises(AssertionError):
        assert_as_a_direct_sum(unguarded, *wanted)


@pytest.mark.sample(opencl={"layout": ["NCHW"]})
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("taps", [(41, 35), (1, 50), (70, 1)])
def test_groups_a_bias_and_filters_in_several_pieces(device, rng, layout, taps):
    x = rng.standard_normal((2, 3, 45, 52), np.float32) * np.geomspace(1e-9, 1e3, 52, dtype="f")
    x[..., 30:, :] *= 1e-9
    x = x if layout == "NCHW" else x.transpose(0, 2, 3, 1)
    weight, bias = rng.standard_normal((6, 1, *taps), np.float32), np.float32([0, 1e-8] * 3)
    param = GuardedParam(weight, bias, padding=((30, 9), (2, 7)), groups=3, layout=layout)
    exact, magnitude = exact_and_magnitude(x, param)
    bias = bias if layout == "NHWC" else bias[:, None, None]
    for result in results(x, param, device):
        assert_as_a_direct_sum(result, exact + bias, magnitude + bias)
    for kernel in testing.kernels(device, "conv"):
        if kernel.name in fft_kernels(device):
            for nonfinite in False, True:
                case = testing.Case(param, x.shape, "f", extras=("residual",), nonfinite=nonfinite)
                testing.Checker().check(kernel, device, case)


@pytest.mark.parametrize("largest", [1, 40, 280])
def test_whole_numbers_are_exact(device, rng, largest):
    x = skimage.data.camera()[None, None, 60:200, 150:300].astype("f")
    param = GuardedParam(rng.integers(-largest // 4, largest + 1, (1, 1, 19, 19)), padding=18)
    exact, magnitude = exact_and_magnitude(x, param)
    assert magnitude.max() < 2**24
    for result in results(x, param, device):
        assert np.array_equal(result, exact)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
def test_an_outlier_reaches_only_its_windows(device, outlier):
    x = np.zeros((1, 1, 60, 60), np.float32)
    x[0, 0, 10, 10], x[0, 0, 16, 16] = outlier, 0.5
    param = GuardedParam(np.full((1, 1, 9, 9), 0.25), padding=4)
    for result in results(x, param, device):
        np.testing.assert_allclose(result, conv_direct.op(x, param, "reference"), 1e-5, 0)


def conv2d_of_a_plane(x, weight, **options):
    return functional.conv2d(x[None].astype("f"), weight[None, None], padding="same", **options)[0]


def convolve2d(x, weight, **options):
    return functional.convolve2d(x, weight, "same", **options)


@pytest.mark.parametrize("function", [conv2d_of_a_plane, convolve2d])
@pytest.mark.parametrize("method", [None, "winograd"])
def test_an_impulse_and_a_star(device, function, method):
    x, options = np.zeros((256, 256)), {"device": device, "method": method}
    x[100, 100] = 1
    for size in 3, 9, 31:
        result = function(x, np.ones((size, size)), **options)
        assert np.count_nonzero(result) == np.count_nonzero(result == 1) == size**2
    sky = function(np.where(x, 1e9, 1), np.ones((9, 9)) / 81, **options)
    sky[96:105, 96:105] = 1
    np.testing.assert_allclose(sky[4:-4, 4:-4], 1, 1e-5)


@pytest.mark.parametrize("function", [conv2d_of_a_plane, convolve2d])
def test_method_names_the_algorithm(device, rng, function):
    x, weight = rng.standard_normal((40, 50), np.float32), rng.standard_normal((9, 9))
    weight += weight[::-1, ::-1].copy()
    param = conv2d.Param(weight[None, None], padding="same")
    for method, package in ("fft", conv_fft), ("direct", conv_direct):
        result = function(x, weight, device=device, method=method)
        assert np.array_equal(result, package.op(x[None, None], param, device)[0, 0])
        np.testing.assert_allclose(result, scipy.signal.correlate2d(x, weight, "same"), 0, 1e-4)
    with pytest.raises(ValueError, match=r"method must be one of .* not 'auto'"):
        function(x, weight, method="auto")
