"""Inputs that other libraries have got wrong, with their literal results."""

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, testing
from opkernels.runtime import discovery


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_large_float16_values_do_not_overflow(cuda, layout):
    weight = np.zeros((64, 64, 3, 3))
    weight[range(64), range(64), 1, 1] = 1
    x = np.full((1, 64, 64, 64), 20000, np.float16)
    for device in (cuda, "reference"):
        assert (conv2d.op(x, conv2d.Param(weight, padding=1, layout=layout), device) == 20000).all()


def test_a_float16_sum_does_not_stall(cuda):
    mean = conv2d.Param(np.full((1, 1, 64, 64), 1 / 4096))
    assert conv2d.op(np.ones((1, 1, 64, 64), np.float16), mean, cuda).item() == 1


def test_every_small_size(device, rng):
    param = conv2d.Param(rng.standard_normal((16, 16, 3, 3), np.float32), padding=1)
    for height, width in np.ndindex(19, 19):
        x = rng.standard_normal((1, 16, height + 1, width + 1), np.float32)
        testing.assert_conv_close(conv2d.op(x, param, device), x, param)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_unset_scratch_is_not_read(device, layout):
    case = testing.Case(
        conv2d.Param(ones(5, 3, 3, 3), padding=1, layout=layout), (1, 3, 3, 3), "float32"
    )
    for kernel in testing.kernels(device, "conv"):
        if "float32" in kernel.dtypes:
            testing.Checker().check(kernel, device, case)


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
def test_a_nan_is_neither_smeared_nor_swallowed(any_device, activation):
    x = ones(1, 1, 16, 16)
    x[0, 0, 8, 8] = np.nan
    y = conv2d.op(x, conv2d.Param(ones(1, 1, 3, 3), padding=1, activation=activation), any_device)
    assert np.isnan(y).sum() == np.isnan(y[0, 0, 7:10, 7:10]).sum() == 9


def test_infinities_through_activations(any_device):
    x = np.array([[[[-np.inf, np.inf]]]], np.float32)
    for settings, expected in [
        ({"activation": "relu"}, [0, np.inf]),
        ({"activation": "relu6"}, [0, 6]),
        ({"activation": "leaky_relu", "slope": -2}, [np.inf, np.inf]),
    ]:
        assert (
            conv2d.op(x, conv2d.Param(ones(1, 1, 1, 1), **settings), any_device).ravel().tolist()
            == expected
        )


def test_dilated_depthwise(any_device):
    param = conv2d.Param(ones(4, 1, 3, 3), dilation=2, padding=2, groups=4)
    taps = np.array([2, 2, 3, 2, 2])
    y = conv2d.op(
        ones(1, 4, 5, 5), param, any_device, out=np.full((1, 4, 5, 5), np.nan, np.float32)
    )
    assert (y == np.outer(taps, taps)).all()


def test_same_padding_counts_dilation(any_device):
    y = conv2d.op(
        ones(1, 1, 22, 22), conv2d.Param(ones(1, 1, 3, 3), padding="same", dilation=2), any_device
    )
    assert y.shape == (1, 1, 22, 22)
    assert y[0, 0, 0, :3].tolist() == [4, 4, 6]


def test_a_weights_strides(any_device):
    weight = np.arange(144, dtype=np.float32).reshape(3, 3, 4, 4)[:, :, ::2, ::2]
    assert conv2d.op(ones(1, 3, 2, 2), conv2d.Param(weight), any_device).ravel().tolist() == [
        252,
        828,
        1404,
    ]


def test_denormals_are_kept(any_device):
    x = np.full((1, 1, 1, 1), 2.0**-140, np.float32)
    assert conv2d.op(x, conv2d.Param([[[[2]]]]), any_device).item() == 2.0**-139


@pytest.mark.parametrize(
    ("channels", "size", "taps", "settings"),
    [
        (3072, 13, 3, {"padding": 1}),  # 27,648 products in a sum
        (1, 140, 127, {}),
        (2, 9, 3, {"padding": 30}),
        (3, 40, 2, {"stride": 37}),
        (20, 40, 3, {"dilation": 36, "padding": "same"}),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_extreme_shapes(device, rng, layout, channels, size, taps, settings):
    sizes = {"N": 1, "C": channels, "H": size, "W": size}
    x = rng.standard_normal([sizes[axis] for axis in layout], np.float32)
    param = conv2d.Param(rng.standard_normal((16, channels, taps, taps)), layout=layout, **settings)
    testing.assert_conv_close(conv2d.op(x, param, device), x, param)


def test_huge_dilation_needs_little_workspace():
    param = conv2d.Param(ones(1, 1, 3, 3), dilation=10**6, padding="same")
    assert conv2d.plan((1, 1, 5, 5), "float32", param).workspace < 1 << 20
    assert (conv2d.op(ones(1, 1, 5, 5), param) == 1).all()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("taps", [1, 3])
def test_nothing_past_an_array_is_touched(fenced, rng, layout, taps):
    param = conv2d.Param(rng.standard_normal((13, 7, taps, taps)), padding="same", layout=layout)
    x = fenced(rng.standard_normal((2, 7, 7, 7), np.float32))
    residual = fenced(conv2d.op(x, param))
    testing.assert_conv_close(
        conv2d.op(x, param, out=fenced(residual), residual=residual), x, param, residual
    )


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_result_of_more_than_2_to_the_31_elements(device, much_memory, layout):
    batch, channels, side = 33, 1024, 256
    param = conv2d.Param(np.arange(channels).reshape(-1, 1, 1, 1) - 512, layout=layout)
    images = (np.arange(batch * side * side) % 3).reshape(batch, side, side)
    found = discovery.find(device)
    for dtype in ["float32"] + ["float16"] * (device == "cuda"):
        x = opkernels.to_device(np.expand_dims(images, layout.index("C")).astype(dtype), device)
        if device == "opencl" and found.handle.max_mem_alloc_size < 4 * images.size * channels:
            with pytest.raises(MemoryError, match="in one buffer"):
                conv2d.op(x, param)
            return
        last = opkernels.to_host(conv2d.op(x, param)[-1])
        expected = images[-1, :, :, None] * (np.arange(channels, dtype=dtype) - 512)
        assert np.array_equal(last if layout == "NHWC" else last.transpose(1, 2, 0), expected)


def test_transposing_to_nchw_stays_in_the_workspace(fenced, threads):
    threads(1)
    for width in range(1, 34):  # the last square starts at each distance from a block's end
        x, param = ones(1, 1, 10, 2 * width), conv2d.Param(ones(16, 1, 1, 1), stride=(1, 2))
        for rows in (1, 5, 10):
            plan = conv2d.plan(x[:, :, :rows].shape, "float32", param)
            out, workspace = np.zeros(plan.out_shape, "f"), fenced(np.zeros(plan.workspace, "B"))
            plan._launch.bind(x, out, workspace, None)()
            assert (out == 1).all()
