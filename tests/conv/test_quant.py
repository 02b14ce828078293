"""uint8 convolution: its arguments, its literal results, and ONNX Runtime's bytes."""

import pickle

import numpy as np
import pytest

import opkernels
from bench import cpu_runtimes
from opkernels import conv2d, conv_fft, conv_winograd
from opkernels.conv2d import Param, Quant

W, PLAIN = np.ones((2, 1, 3, 3), np.int8), {"src": (1, 0), "weight": (1, 0), "dst": (1, 0)}


@pytest.fixture
def results(any_device, plans):
    """What every kernel gives, which must be one and the same."""

    def run(x, weight, bias=None, *, src=(1, 0), scale=1, zero=0, dst=(1, 0), **settings):
        x, quant = np.array(x, np.uint8, ndmin=4), Quant(src, (scale, zero), dst)
        param = Param(weight, bias, quant=quant, **settings)
        (only,) = {tuple(plan(x).ravel().tolist()) for plan in plans(x, param, any_device)}
        return list(only)

    return run


def test_pair_sums_do_not_saturate(results):
    weight = np.full((1, 2, 1, 1), 127, np.int8)
    assert results([[[255]], [[255]]], weight, scale=1 / 512) == [127]


def test_padding_is_the_zero_point(results):
    assert results(128, W[:1], src=(1, 128), dst=(1, 77), padding=1) == [77]


def test_ties_go_to_even_before_the_zero_point(results):
    one = np.ones((1, 1, 1, 1), np.uint8)
    assert results([1, 3, 5], one, scale=0.5) == [0, 2, 2]
    assert results([1, 3, 5], one, scale=0.5, dst=(1, 1)) == [1, 3, 3]


def test_activations_narrow_the_clamp(results):
    one, settings = np.ones((1, 1, 1, 1), np.int8), {"src": (0.25, 100), "dst": (0.25, 10)}
    assert results([0, 95, 110, 255], one, **settings) == [0, 5, 20, 165]
    assert results([0, 95, 110, 255], one, **settings, activation="relu") == [10, 10, 20, 165]
    assert results([0, 95, 110, 255], one, **settings, activation="relu6") == [10, 10, 20, 34]


def test_a_table_serves_any_activation(any_device):
    quant = Quant((0.05, 128), (1, 0), (1 / 256, 0), before_activation=(0.05, 128))
    param = Param(np.ones((1, 1, 1, 1), np.int8), activation="sigmoid", quant=quant)
    x = np.uint8([[[[0, 108, 128, 148, 255]]]])
    assert conv2d.op(x, param, any_device).ravel().tolist() == [0, 69, 128, 187, 255]


@pytest.mark.parametrize(("dtype", "low"), [("uint8", 0), ("int8", -128)])
def test_a_residual_is_added_before_the_clamp(any_device, dtype, low):
    quant = Quant((1, low + 10), (1, 0), (2, low + 5), residual=(0.5, low + 100))
    param = Param(np.full((1, 1, 1, 1), 4, np.int8), activation="relu", quant=quant)
    x, residual = (np.add([[[v]]], low).astype(dtype) for v in ([0, 5, 20, 255], [0, 200, 60, 0]))
    result = conv2d.op(x, param, any_device, residual=residual)
    assert result.dtype == dtype
    assert (result.ravel().astype(int) - low).tolist() == [5, 20, 15, 255]


def test_four_127s_times_four_127s(any_device):
    quant = Quant((1, 0), (1, 0), (1, 0))
    param = Param(np.full((1, 4, 1, 1), 127, np.int8), [-64500], quant=quant)
    assert conv2d.op(np.full((1, 4, 1, 1), 127, np.int8), param, any_device).item() == 16


def test_each_channel_has_its_scale_and_zero_point(results):
    assert results(np.full((3, 3), 2), W, [4, -4], scale=[1, 0.5], zero=[0, -2]) == [22, 25]


@pytest.mark.parametrize(("weight", "zero", "expected"), [(255, 0, 228), (0, 255, 28)])
def test_weights_beyond_int8_at_the_border(results, weight, zero, expected):
    """Four taps of nine see the image, each with 100 × ±255."""
    weights = np.full((1, 1, 3, 3), weight, np.uint8)
    settings = {"src": (1, 7), "zero": zero, "dst": (1020, 128), "padding": 1}
    assert results(np.full((2, 2), 107), weights, **settings) == [expected] * 4


def test_the_largest_dilation_at_the_border(results):
    weight, settings = (
        np.ones((1, 1, 1, 3), np.int8),
        {"dilation": (2**31 - 1, 1), "padding": (0, 1)},
    )
    assert results([[129] * 3] * 2, weight, src=(1, 128), **settings) == [2, 3, 2] * 2


def test_long_sums_are_exact(results):
    """The sum is odd and far above 2**24, and the bias takes all but 77 of it back."""
    weight, total = np.full((1, 1, 33, 33), 255, np.uint8), 33 * 33 * 255 * 255
    assert results(np.full((33, 33), 255), weight, [77 - total]) == [77]


def test_huge_multipliers_clamp(results):
    assert results(
        [0, 1, 2], np.full((1, 1, 1, 1), 99, np.int8), src=(1, 1), scale=3e38, dst=(1, 9)
    ) == [0, 9, 255]


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (24, 1)])
def test_onnx_runtime_gives_the_same_bytes(device, rng, groups, stride):
    x = rng.integers(0, 256, (2, 24, 15, 17), np.uint8)
    weight = rng.integers(0, 256, (24, 24 // groups, 3, 3), np.uint8)
    quant = Quant(
        src=(2**-5, 120), weight=(3 * 2**-10, 131), dst=(2**-3 if groups == 1 else 2**-5, 100)
    )
    bias = rng.integers(-9999, 9999, 24, np.int32)
    param = Param(weight, bias, stride=stride, padding=1, groups=groups, quant=quant)
    ((_, theirs),) = cpu_runtimes.onnx_runtime(x, param)
    assert len(np.unique(theirs())) > 200
    for name in (device, "reference"):
        assert np.array_equal(conv2d.op(x, param, name), theirs())


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"src": 1}, TypeError, r"src must be \(scale, zero\)"),
        ({"src": (0, 0)}, ValueError, "src scale must be a positive"),
        ({"dst": (1e-60, 0)}, ValueError, "dst scale must be a positive, finite float32"),
        ({"dst": (np.nan, 0)}, ValueError, "dst scale"),
        ({"src": ([1, 2], 0)}, TypeError, "src scale must be a number"),
        ({"src": (1, 256)}, ValueError, "src zero point must be at most 255"),
        ({"dst": (1, -129)}, ValueError, "dst zero point must be at least -128"),
        ({"src": (1, 0.5)}, TypeError, "src zero point must be an integer"),
        ({"weight": ([1, 2, 3], 0)}, ValueError, "weight scale must be one value or 2"),
        ({"weight": (1, 128)}, ValueError, "weight zero point must fit int8"),
        ({"src": (1e30, 0), "dst": (1e-30, 0)}, ValueError, "must fit float32"),
    ],
)
def test_bad_scales_and_zero_points(settings, error, message):
    with pytest.raises(error, match=message):
        Param(W, quant=Quant(**PLAIN | settings))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"weight": W.astype("f")}, TypeError, "uint8 or int8, not float32"),
        ({"bias": [0.5, 1]}, TypeError, "bias must have dtype int32"),
        ({"bias": [2**31, 0]}, ValueError, "bias must fit int32"),
        ({"bias": [2**31 - 9 * 255, 0]}, ValueError, "sums must fit int32"),
        ({"activation": "leaky_relu", "slope": 0.1}, ValueError, "with quant, activation"),
    ],
)
def test_bad_params(settings, error, message):
    with pytest.raises(error, match=message):
        Param(**{"weight": W} | settings, quant=Quant(**PLAIN))


def test_bad_calls():
    x, param = np.ones((1, 1, 3, 3), np.uint8), Param(W, quant=Quant(**PLAIN))
    with pytest.raises(TypeError, match="dtype uint8 or int8, since param has quant"):
        conv2d.op(x.astype("f"), param)
    with pytest.raises(ValueError, match="dst zero point must fit uint8"):
        conv2d.op(x, Param(W, quant=Quant(**PLAIN | {"dst": (1, -1)})))
    with pytest.raises(TypeError, match="needs a Param with quant"):
        conv2d.op(x, Param(W.astype("f")))
    with pytest.raises(TypeError, match="residual must be None"):
        conv2d.op(x, param, residual=conv2d.op(x, param))
    with pytest.raises(opkernels.UnsupportedError, match="not uint8"):
        conv_fft.op(x, param)


@pytest.mark.parametrize("sign", [1, -1])
def test_winograd_is_exact_up_to_its_limit(rng, sign):
    """One more channel would take a sum past 2²⁵."""

    def layer(channels):
        weight = np.full((1, channels, 3, 3), sign * 127, np.int8)
        bias = [100 - 255 * int(weight.sum())]
        return Param(weight, bias, quant=Quant(**PLAIN))

    x = np.full((1, 115, 6, 6), 255, np.uint8)
    x[0, :, 3:] = rng.integers(0, 256, (115, 3, 6))
    result = conv_winograd.op(x, layer(115), "cpu")
    assert result[0, 0, 0].tolist() == [100] * 4
    np.testing.assert_array_equal(result, conv2d.op(x, layer(115), "reference"))
    with pytest.raises(opkernels.UnsupportedError, match=r"below 2\*\*25"):
        conv_winograd.op(np.zeros((1, 116, 6, 6), np.uint8), layer(116), "cpu")


def test_it_pickles():
    param = pickle.loads(pickle.dumps(Param(W, quant=Quant(**PLAIN | {"weight": ([1, 2], 0)}))))
    assert conv2d.op(np.ones((1, 1, 3, 3), np.uint8), param).ravel().tolist() == [9, 18]
