import numpy as np
import pytest
import scipy.signal

import opkernels
from opkernels import conv_fft, testing
from opkernels._core.param import BorrowedWeights


def assert_like_scipy(y, x, weight, mode):
    expected = scipy.signal.correlate(x.astype(float), weight.astype(float), mode, "fft")
    assert np.linalg.norm(y - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("size", "taps"),
    [
        ((300, 333), (63, 63)),
        ((257, 300), (257, 300)),
        ((200, 180), (129, 65)),
        ((1, 20000), (1, 1001)),
        ((3000, 2), (400, 1)),
    ],
    ids=str,
)
def test_kernels_up_to_the_size_of_the_image(plans, device, rng, size, taps):
    x, weight = rng.standard_normal(size, np.float32), rng.standard_normal(taps, np.float32)
    param = conv_fft.Param(weight[None, None], padding=(taps[0] - 1, taps[1] - 1))
    for plan in plans(x[None, None], param, device, prefix="fft", heavy=taps[0] * taps[1] > 4000):
        assert_like_scipy(plan(x[None, None])[0, 0], x, weight, "full")


def test_hundreds_of_channels(device, rng):
    x = rng.standard_normal((1, 200, 24, 24), np.float32)
    weight = rng.standard_normal((130, 200, 9, 9), np.float32)
    y = conv_fft.op(x, conv_fft.Param(weight), device)
    for out in (0, 64, 129):
        assert_like_scipy(y[:, out], x[0], weight[out], "valid")


def test_images_of_a_batch_do_not_touch(device, rng):
    x = rng.standard_normal((3, 1, 20, 20), np.float32)
    param = conv_fft.Param(rng.standard_normal((1, 1, 7, 7)))
    before = conv_fft.op(x, param, device)
    x[1] *= 1e20
    assert np.array_equal(conv_fft.op(x, param, device)[::2], before[::2])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("marker", [np.nan, -np.inf, -3.4e38, 1e20])
def test_a_marker_reaches_its_own_windows_alone(plans, device, rng, layout, marker):
    x = rng.standard_normal((2, 6, 70, 90), np.float32)
    x[0, 1, 20:41, 30:65], x[1, 5, 0, -1], x[1, 0, 33:35, :2] = marker, marker, marker
    x = x.transpose(["NCHW".index(axis) for axis in layout])
    weight = rng.uniform(0.1, 1, (10, 3, 7, 9)) / 200
    param = conv_fft.Param(weight, padding=(3, 5), groups=2, layout=layout)
    expected = conv_fft.op(x, param, "reference")
    for plan in plans(x, param, device, prefix="fft"):
        np.testing.assert_allclose(plan(x), expected, rtol=1e-5, atol=1e-6)


def test_a_nan_under_a_large_kernel_does_not_stall(device, rng):
    """Direct sums for its tiles are 10**12 products."""
    x = rng.standard_normal((1, 1, 1500, 1500), np.float32)
    x[0, 0, 700:900, 700:900] = np.nan
    y = conv_fft.op(x, conv_fft.Param(np.ones((1, 1, 701, 701)), padding="same"), device)
    assert np.isnan(y).sum() == np.isnan(y[0, 0, 350:1250, 350:1250]).sum() == 900**2


def test_weights_that_overflow_the_transform(plans, device):
    x, param = (
        np.full((1, 1, 40, 40), 1e19, np.float32),
        conv_fft.Param(np.full((1, 1, 2, 2), 8e18)),
    )
    for plan in plans(x, param, device, prefix="fft"):
        np.testing.assert_allclose(plan(x), 3.2e38, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "settings", "reason"),
    [
        ("float16", {}, "conv_fft: on cpu, this takes src of float32, not float16"),
        ("float32", {"stride": 2}, "no stride or dilation"),
        ("float32", {"dilation": 2}, "no stride or dilation"),
    ],
)
def test_refusals_say_why(dtype, settings, reason):
    with pytest.raises(opkernels.UnsupportedError, match=reason):
        conv_fft.plan((1, 1, 9, 9), dtype, conv_fft.Param(np.ones((1, 1, 3, 3)), **settings))


def test_spectra_too_large_for_memory_are_refused():
    param = conv_fft.Param(BorrowedWeights(np.broadcast_to(np.float32(0), (4096, 4096, 9, 9))))
    with pytest.raises(opkernels.UnsupportedError, match=r"would take .* GiB"):
        conv_fft.plan((1, 4096, 500, 500), "float32", param)


def test_sums_of_padding_are_judged_though_nans_hide_every_other_output(rng):
    x = rng.standard_normal((1, 3, 3, 2), np.float32)
    x[0, 0, 1, 1] = np.nan
    param = conv_fft.Param(rng.standard_normal((1, 3, 3, 3)), padding=((0, 0), (0, 3)))
    y = conv_fft.op(x, param)
    testing.assert_conv_close(y, x, param, kernel="fft")
    y[..., -1] = 1e-3
    with pytest.raises(AssertionError, match="wrong"):
        testing.assert_conv_close(y, x, param, kernel="fft")
