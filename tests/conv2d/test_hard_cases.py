"""Inputs that other libraries have got wrong, with their literal results."""

import numpy as np
import pytest

import opkernels
from opkernels import conv2d, conv_gemm, testing
from opkernels._kernels.conv.accuracy import assert_samples_close
from opkernels._runtime import discovery


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.sample(opencl={"layout": ["NHWC"]})
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_large_float16_values_do_not_overflow(plans, any_device, layout):
    weight = np.zeros((64, 64, 3, 3))
    weight[range(64), range(64), 1, 1] = 1
    x = np.full((1, 64, 64, 64), 20000, np.float16)
    for plan in plans(x, conv2d.Param(weight, padding=1, layout=layout), any_device):
        assert (plan(x) == 20000).all(), plan


def test_a_float16_sum_does_not_stall(plans, any_device):
    x, mean = np.ones((1, 1, 64, 64), np.float16), conv2d.Param(np.full((1, 1, 64, 64), 1 / 4096))
    assert {plan(x).item() for plan in plans(x, mean, any_device)} == {1}


def test_every_float16_passes_through(plans, device):
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(1, 1, 256, 256)
    for plan in plans(x, conv2d.Param(ones(1, 1, 1, 1)), device):
        assert np.array_equal(plan(x), x, equal_nan=True), plan


@pytest.mark.sample(opencl={"device": []})
def test_every_small_size(plans, device, rng):
    param = conv2d.Param(rng.standard_normal((16, 16, 3, 3), np.float32), padding=1)
    for height, width in np.ndindex(19, 19):
        x = rng.standard_normal((1, 16, height + 1, width + 1), np.float32)
        tiled = plans(x, param, device, "winograd", heavy=True)
        for plan in (conv2d.plan(x.shape, x.dtype, param, device), *tiled):
            testing.assert_conv_close(plan(x), x, param, kernel=plan.kernel)


@pytest.mark.sample(opencl={"layout": []})  # Oclgrind and the checker cover it there.
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_unset_scratch_is_not_read(device, layout):
    case = testing.Case(
        conv2d.Param(ones(5, 3, 3, 3), padding=1, layout=layout), (1, 3, 3, 3), "float32"
    )
    for kernel in testing.kernels(device, "conv"):
        if not kernel.why_unsupported(case.problem, discovery.find(device).traits):
            testing.Checker().check(kernel, device, case)


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
def test_a_nan_is_neither_smeared_nor_swallowed(plans, any_device, activation):
    x = ones(1, 1, 16, 16)
    x[0, 0, 8, 8] = np.nan
    for plan in plans(
        x, conv2d.Param(ones(1, 1, 3, 3), padding=1, activation=activation), any_device
    ):
        y = plan(x)
        assert np.isnan(y).sum() == np.isnan(y[0, 0, 7:10, 7:10]).sum() == 9, plan


def test_infinities_through_activations(plans, any_device):
    x = np.array([[[[-np.inf, 0, 0, np.inf]]]], np.float32)
    for settings, expected in [
        ({"activation": "relu"}, [0, np.inf]),
        ({"activation": "relu6"}, [0, 6]),
        ({"activation": "leaky_relu", "slope": -2}, [np.inf, np.inf]),
    ]:
        for plan in plans(x, conv2d.Param(ones(1, 1, 1, 3), **settings), any_device):
            assert plan(x).ravel().tolist() == expected, plan


def test_a_transform_that_overflows_gives_the_finite_sum(plans, device):
    x, weight = np.full((1, 1, 12, 12), 3e38, np.float32), np.full((1, 1, 3, 3), 1 / 16)
    for plan in plans(x, conv2d.Param(weight), device):
        assert np.allclose(plan(x), 3e38 / 16 * 9, rtol=1e-5, atol=0), plan


def test_a_lone_small_product_keeps_its_digits(plans, device):
    weight = ones(1, 1, 3, 3)
    weight[0, 0, 1, 1] = 1e-6
    for plan in plans(x := ones(1, 1, 1, 1), conv2d.Param(weight, padding=1), device):
        split = plan.kernel.startswith(("gemm_hopper", "gemm_mma", "gemm_patch"))  # 22 bits
        assert abs(plan(x).item() / np.float32(1e-6) - 1) <= 2**-22 * split, plan


def test_dilated_depthwise(plans, any_device):
    x, param = ones(1, 4, 5, 5), conv2d.Param(ones(4, 1, 3, 3), dilation=2, padding=2, groups=4)
    taps = np.array([2, 2, 3, 2, 2])
    for plan in plans(x, param, any_device):
        assert (plan(x, out=x * np.nan) == np.outer(taps, taps)).all(), plan


def test_same_padding_counts_dilation(any_device):
    y = conv2d.op(
        ones(1, 1, 22, 22), conv2d.Param(ones(1, 1, 3, 3), padding="same", dilation=2), any_device
    )
    assert y.shape == (1, 1, 22, 22)
    assert y[0, 0, 0, :3].tolist() == [4, 4, 6]


def test_a_weights_strides(plans, any_device):
    x, weight = (
        ones(1, 3, 2, 2),
        np.arange(144, dtype=np.float32).reshape(3, 3, 4, 4)[:, :, ::2, ::2],
    )
    for plan in plans(x, conv2d.Param(weight), any_device):
        slack = 0.01 * plan.kernel.startswith("fft")
        assert plan(x).ravel() == pytest.approx([252, 828, 1404], rel=0, abs=slack), plan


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
@pytest.mark.sample(cpu={"layout": ["NHWC"]}, opencl={"layout": ["NHWC"], "taps": [2, 3]})
def test_extreme_shapes(plans, device, rng, layout, channels, size, taps, settings):
    sizes = {"N": 1, "C": channels, "H": size, "W": size}
    x = rng.standard_normal([sizes[axis] for axis in layout], np.float32)
    param = conv2d.Param(rng.standard_normal((16, channels, taps, taps)), layout=layout, **settings)
    # Off the CPU, the largest tiles of FFT would take gigabytes for the deepest layer.
    kernels = ("gemm", "direct", "wino", "fft_1024", "fft_gpu_1024", "fft_cpu_512")
    for plan in plans(
        x, param, device, "" if device == "cpu" else kernels, heavy=channels * taps**2 > 9999
    ):
        assert_samples_close(plan(x), x, param, plan.kernel)


@pytest.mark.parametrize("stride", [(2**31 - 1, 1), (2**30, 2), (1, 2**31 - 1)], ids=str)
def test_a_huge_stride_does_not_wrap_round(plans, device, stride):
    x, param = ones(2, 1, 8, 40), conv2d.Param(ones(1, 1, 3, 3), stride=stride)
    for plan in plans(x, param, device):
        assert (plan(x) == 9).all(), plan


def test_huge_dilation_needs_little_workspace(plans, device):
    x, param = ones(1, 1, 5, 5), conv2d.Param(ones(1, 1, 3, 3), dilation=10**6, padding="same")
    for plan in plans(x, param, device):
        assert plan.workspace < 1 << 20
        assert (plan(x) == 1).all()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize(
    ("channels", "out", "groups", "taps", "stride"),
    [
        (7, 13, 1, 1, 1),
        (7, 13, 1, 3, 1),
        (3, 2, 1, 3, 2),
        (16, 16, 1, 3, 1),
        (17, 17, 17, 3, 1),
        (1, 1, 1, 3, 3),
    ],
)
def test_nothing_past_an_array_is_touched(
    plans, fenced, rng, layout, dtype, channels, out, groups, taps, stride
):
    quant = conv2d.Quant((1, 3), (0.1, 0), (1, 128)) if dtype == "uint8" else None
    weight = rng.integers(-9, 9, (out, channels // groups, taps, taps), np.int8 if quant else int)
    param = conv2d.Param(
        weight, stride=stride, padding="same", groups=groups, layout=layout, quant=quant
    )
    sizes = {"N": 2, "C": channels, "H": 11, "W": 7}
    x = fenced(rng.integers(0, 9, [sizes[axis] for axis in layout]).astype(dtype))
    for plan in plans(x, param):
        y, residual = (fenced(np.ones(plan.out_shape, dtype)) for _ in range(2))
        workspace, residual = fenced(np.zeros(plan.workspace, "B")), None if quant else residual
        plan._launch.bind(x, y, workspace, residual)()
        testing.assert_conv_close(y, x, param, residual, kernel=plan.kernel)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("channels", "out", "groups"), [(150, 70, 1), (40, 40, 40), (12, 24, 6)])
def test_bits_do_not_depend_on_threads(plans, threads, rng, layout, channels, out, groups):
    sizes = {"N": 2, "C": channels, "H": 41, "W": 37}
    x = rng.standard_normal([sizes[axis] for axis in layout], np.float32)
    weight = rng.standard_normal((out, channels // groups, 3, 3), np.float32)
    param, results = conv2d.Param(weight, padding=1, groups=groups, layout=layout), []
    for count in (1, 3, 16):
        threads(count)
        chosen = conv2d.plan(x.shape, x.dtype, param)
        results.append([(p.kernel, p(x).tobytes()) for p in (chosen, *plans(x, param))])
    assert results[0] == results[1] == results[2]


@pytest.mark.xdist_group("memory")
@pytest.mark.sample(cpu={"layout": []}, opencl={"layout": ["NHWC"]})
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


@pytest.mark.exhaustive
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    ("kernel", "layout"), [("winograd_4x4_3x3", "NHWC"), ("fft_8x", "NCHW"), ("direct", "NHWC")]
)
def test_a_result_of_more_than_2_to_the_31_elements_by_other_algorithms(
    much_memory, kernel, layout
):
    batch, channels, side = 33, 1024, 256
    weight = np.zeros((channels, 1, 3, 3))
    weight[:, 0, 1, 1] = np.arange(channels) - 512
    images = (np.arange(batch * side * side) % 3).reshape(batch, side, side)
    x = np.expand_dims(images, layout.index("C")).astype(np.float32)
    general = (k for k in testing.kernels("cpu", "conv") if "one_output" not in k.needs)
    name = [k.name for k in general if k.name.startswith(kernel)][-1]
    last = conv2d.plan(
        x.shape, x.dtype, conv2d.Param(weight, padding=1, layout=layout), kernel=name
    )(x)[-1]
    expected = images[-1, :, :, None] * weight[:, 0, 1, 1]
    assert np.abs((last if layout == "NHWC" else last.transpose(1, 2, 0)) - expected).max() < 0.01


@pytest.mark.xdist_group("card's memory")
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kernel", "dtype", "channels"),
    [
        ("gemm_hopper_128x128_pair_halo", "float16", 1),
        ("gemm_mma_64x64", "float16", 1),
        ("gemm_patch_128x64", "float16", 1),
        ("gemm_general_64x64", "float16", 1),
        ("direct_few_3s1_4x1", "float16", 1),
        ("winograd_4x4_3x3", "float32", 1),
        ("fft_8192", "float32", 1),
        ("gemm_hopper_128x128", "float16", 1024),
        ("gemm_mma_64x64", "float16", 1024),
        ("direct_one_3s1_4x2", "float16", 1024),
    ],
)
def test_more_than_2_to_the_31_elements_by_each_cuda_kernel(cuda, kernel, dtype, channels, layout):
    """With many input channels, the source is as large, and the layer is in groups."""
    import cupy

    names = [k.name for k in testing.kernels(cuda, "conv")]
    if kernel not in names or cupy.cuda.Device().mem_info[0] < 16 << 30:
        pytest.skip("needs Hopper, or 16 GiB on the card")
    batch, outs, side = 33, 1024, 256
    groups = 1 if channels == 1 else 1024 if kernel.startswith("direct") else 16
    weight = np.zeros((outs, channels // groups, 3, 3))
    weight[:, -1, 1, 1] = np.arange(outs) - 512
    param = conv2d.Param(weight, padding=1, groups=groups, layout=layout)
    images = (np.arange(batch * side * side) % 3).reshape(batch, side, side).astype(dtype)
    x = cupy.asarray(np.expand_dims(images, layout.index("C"))).repeat(channels, layout.index("C"))
    last = conv2d.plan(x.shape, dtype, param, cuda, kernel=kernel)(x)[-1].get()
    del x
    cupy.get_default_memory_pool().free_all_blocks()
    last = last if layout == "NHWC" else last.transpose(1, 2, 0)
    assert np.abs(last[-8:] - images[-1, -8:, :, None] * weight[:, -1, 1, 1]).max() < 0.01


def test_transposing_to_nchw_stays_in_the_workspace(fenced, threads):
    threads(1)
    for width in range(1, 34):  # the last square starts at each distance from a block's end
        x, param = ones(1, 1, 10, 2 * width), conv2d.Param(ones(16, 1, 1, 1), stride=(1, 2))
        for rows in (1, 5, 10):
            plan = conv_gemm.plan(x[:, :, :rows].shape, "float32", param)
            out, workspace = np.zeros(plan.out_shape, "f"), fenced(np.zeros(plan.workspace, "B"))
            plan._launch.bind(x, out, workspace, None)()
            assert (out == 1).all()
