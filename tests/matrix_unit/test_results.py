"""The matrix unit keeps every promise about results, emulated and on the hardware."""

import os

import numpy as np
import pytest

from opkernels import conv2d, conv_transpose, dense, matmul, net, testing
from opkernels._core import dtypes
from opkernels._runtime import registry

pytestmark = pytest.mark.xdist_group("matrix unit")  # These share most of their builds.
# test_weight_gradient.py has cases of its own, which need fewer builds.
KERNELS = [k for k in registry.kernels() if "amx" in k.name and k.family != "conv_grad_weight"]


def convolved(x, param, kernel="gemm_amx"):
    return conv2d.plan(x.shape, x.dtype, param, kernel=kernel)(x)


def multiplied(a, b, **settings):
    param = matmul.Param(**settings)
    return matmul.plan((a.shape, b.shape), a.dtype, param, kernel="matmul_amx")((a, b))


def layer(weight, **settings):
    return conv2d.Param(weight, layout="NHWC", **settings)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_the_checker_passes_emulated(emulated, kernel):
    """On a processor with AMX, tests/testing checks the real instructions."""
    examples = 200 if os.environ.get("OPKERNELS_TEST_ALL") else 4 if "gemm" in kernel.name else 2
    testing.Checker().explore(kernel, "cpu", examples)


@pytest.mark.parametrize("depth", [32, 4608, 30_000])
@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_six_products_are_as_accurate_as_float32(unit, rng, draw, depth):
    x, weight = (getattr(rng, draw)((24, 1, 1, depth), np.float32) for _ in range(2))
    exact = x[:, 0, 0].astype(float) @ weight[:, 0, 0].T.astype(float)
    layered = convolved(x, layer(weight.transpose(0, 3, 1, 2)))[:, 0, 0]
    for y in layered, multiplied(x[:, 0, 0], weight[:, 0, 0], transpose_b=True):
        assert np.linalg.norm(y - exact) < 5e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_pieces_add_up_to_the_value(unit, rng, dtype):
    limits = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(max(limits.smallest_subnormal, 1e-30)), 9, (1, 9, 9, 40)))
    x = (sizes * rng.choice([-1, 1], sizes.shape)).astype(dtype)
    x.flat[:2] = limits.max, limits.min
    np.testing.assert_array_equal(convolved(x, layer(np.eye(40)[..., None, None])), x)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_infinities_give_nan_only_where_they_should(unit, precision):
    """Splitting gives 1 a piece of 0, and rounding would give 1023.9 a negative one."""
    values = np.float32([np.inf, -np.inf, np.nan, 0, 1, -1, 1023.9, -1e-20, 3e38])
    with np.errstate(all="ignore"):
        exact = np.outer(values, values)
    exact[7, 7] = 0  # This product is subnormal.
    product = multiplied(values[:, None], values[None], precision=precision)
    np.testing.assert_allclose(product, exact, rtol=1e-4)
    param = layer(values[3:, None, None, None], precision=precision)
    y = convolved(values.reshape(1, 1, -1, 1), param)
    np.testing.assert_allclose(y[0, 0], exact[:, 3:], rtol=1e-4)


def test_products_of_float16_are_exact(unit, rng):
    """The bias cancels all but the product's last bits."""
    x = np.float16([1 + 7 / 1024, np.inf, 0]).reshape(1, 1, 3, 1)
    weight = np.float16([1 + 5 / 1024, -2, 0]).reshape(3, 1, 1, 1)
    y = convolved(x, layer(weight, bias=[-1 - 12 / 1024, 2, 0]))
    wanted = [[35 / 2**20, -14 / 1024, 0], [np.inf, -np.inf, np.nan], [-1 - 12 / 1024, 2, 0]]
    np.testing.assert_array_equal(y[0, 0], wanted)


def test_a_transposed_convolution_of_float16_keeps_exact_products(unit, rng):
    kernel = testing.kernels("cpu", "conv_transpose")[0]
    param = conv_transpose.Param(rng.standard_normal((64, 32, 3, 3)), layout="NHWC")
    testing.Checker().check(kernel, "cpu", testing.Case(param, (1, 12, 12, 64), "float16"))


@pytest.mark.parametrize("channels", [3, 20])
def test_an_infinity_stays_out_of_the_windows_beside_it(unit, rng, channels):
    """A tile's row is longer than these channels, and the rest of it has no weights."""
    x = rng.standard_normal((1, 8, 20, channels), np.float32)
    x[0, 4, 9, 0] = np.inf
    y = convolved(x, layer(np.ones((4, channels, 3, 3)), padding=1))
    assert np.isposinf(y[0, 3:6, 8:11]).all()
    assert np.count_nonzero(~np.isfinite(y)) == 3 * 3 * 4


@pytest.mark.parametrize(("src_scale", "weight_scale"), [(1e-30, 1), (1, 1e-30), (1e-15, 1e-15)])
def test_small_values_meet_the_bound_down_to_the_limit(unit, rng, src_scale, weight_scale):
    x = rng.standard_normal((1, 6, 6, 64), np.float32) * np.float32(src_scale)
    param = layer(rng.standard_normal((32, 64, 3, 3)) * weight_scale)
    testing.assert_conv_close(convolved(x, param), x, param, kernel="gemm_amx")


def test_subnormal_numbers_count_as_zero(unit):
    x = np.float32([1e-39, 2.0**-126]).reshape(1, 1, 2, 1)
    assert convolved(x, layer(np.full((1, 1, 1, 1), 4))).ravel().tolist() == [0, 2.0**-124]


@pytest.mark.parametrize("kernel", ["gemm_amx", "winograd_amx_4x4_3x3"])
def test_the_bits_do_not_depend_on_the_threads(unit, threads, rng, kernel):
    x, weight = rng.standard_normal((2, 21, 19, 160), np.float32), rng.random((70, 160, 3, 3))
    results = set()
    for count in 1, 2, 7:
        threads(count)
        results.add(convolved(x, layer(weight, padding=1), kernel).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("zero", [0, 128, 255])
@pytest.mark.parametrize(("pixels", "channels", "taps"), [(37, 128, 1), (16, 64, 1), (9, 5, 3)])
def test_bytes_are_exact_up_to_the_end_of_the_source(
    unit, fenced, rng, zero, pixels, channels, taps
):
    """A 1×1 layer's tiles are read in place. Weights that do not fit int8 need window sums."""
    x = fenced(rng.integers(0, 256, (1, 1, pixels, channels), np.uint8))
    weight = rng.integers(0, 256, (40, channels, taps, taps), np.uint8)
    quant = conv2d.Quant((1, 127), (1e-3, zero), (1, 128))
    param = layer(weight, padding="same", quant=quant)
    np.testing.assert_array_equal(convolved(x, param), conv2d.op(x, param, "reference"))


def test_dense_layers_and_products_choose_the_unit(unit):
    weight, dtype = np.zeros((256, 256)), dtypes.BFLOAT16
    assert dense.plan((64, 256), dtype, dense.Param(weight)).kernel == "gemm_amx"
    assert dense.plan((1, 256), dtype, dense.Param(weight)).kernel == "gemm_row"
    assert matmul.plan(((128, 64), (64, 128)), dtype, matmul.Param()).kernel == "matmul_amx"


def test_a_bfloat16_network_stays_in_bfloat16(unit, rng):
    builder = net.Builder()
    x = builder.input("x", (1, 3, 64, 64)).conv("stem", 32, 3, stride=2, padding=1).relu()
    y = x.conv("widen", 96).relu().conv("depthwise", 96, 3, padding=1, groups=96).relu()
    graph = builder.graph((y.conv("project", 32) + x).max_pool(2).conv("last", 64))
    model, picture = net.compile(graph, dtype="bfloat16"), rng.random((1, 3, 64, 64), np.float32)
    wanted = net.compile(graph, "reference")(picture)
    assert np.linalg.norm(model(picture) - wanted) < 1e-2 * np.linalg.norm(wanted)
    *tasks, _ = model._schedule({"x": picture}).tasks
    assert tasks[0].kernel.name == tasks[1].kernel.name == "gemm_amx"
    assert {task.step.output.dtype for task in tasks} == {"bfloat16"}
