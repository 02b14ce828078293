"""`matmul` follows NumPy, is as accurate as convolution, and names what is wrong with bad input."""

import numpy as np
import pytest

import opkernels
from opkernels import matmul, testing


def integers(rng, *shapes, dtype="float32"):
    """Their products are exact."""
    return tuple(rng.integers(-9, 10, shape).astype(dtype) for shape in shapes)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((4, 1, 5), (5, 3)),
        ((2, 1, 3, 7, 5), (4, 1, 5, 9)), ((3, 0), (0, 4)), ((0,), (0,)), ((0, 3, 2), (2, 4)),
        ((2, 3, 2), (2, 0)), ((2, 400, 32), (2, 32, 400)), ((500, 270), (270, 290)),
    ],
    ids=str,
)  # fmt: skip
def test_shapes(any_device, rng, shapes):
    a, b = integers(rng, *shapes)
    np.testing.assert_array_equal(matmul.op((a, b), matmul.Param(), any_device), a @ b, strict=True)


def test_transposed_operands_on_the_device(device, rng):
    a, b = integers(rng, (2, 33, 70), (18, 2, 33))
    param = matmul.Param(transpose_a=True, transpose_b=(1, -1, 0), scale=0.5)
    result = matmul.op(opkernels.to_device((a, b), device), param)
    assert np.array_equal(opkernels.to_host(result), a.swapaxes(1, 2) @ b.transpose(1, 2, 0) / 2)


def test_strided_arrays_and_one_array_twice(any_device, rng):
    (a,), out = integers(rng, (12, 20)), np.zeros((6, 12), "f")
    a = a[::2, ::-1]
    matmul.op((a, a), matmul.Param(transpose_b=True), any_device, out=out[:, ::2])
    assert np.array_equal(out[:, ::2], a @ a.T)


def test_sums_and_the_scale_are_float32(any_device):
    a = np.full((2, 4), 400, np.float16)
    wide = matmul.op((a, a), matmul.Param(transpose_b=True, dtype="float32"), any_device)
    assert wide.tolist() == [[640_000] * 2] * 2
    scaled = matmul.op((a, a), matmul.Param(transpose_b=True, scale=2**-10), any_device)
    assert (scaled.dtype, scaled[0, 0]) == (np.float16, 625)


@pytest.mark.parametrize("depth", [60_000, 300_000])
def test_a_long_sum_keeps_its_accuracy(device, rng, depth):
    a, b = rng.random((3, depth), "f"), rng.random((depth, 3), "f")
    np.testing.assert_allclose(matmul.op((a, b), matmul.Param(), device), a.astype(float) @ b, 3e-6)


def test_infinities_stay_infinite(any_device):
    a, b = np.float32([[np.inf, 1], [1.0001, 2]]), np.float32([[1, -np.inf], [3.0001, 0]])
    result = matmul.op((a, b), matmul.Param(), any_device)
    np.testing.assert_allclose(result, [[np.inf, -np.inf], [7.0003, -np.inf]], 1e-6)


def test_the_thread_count_changes_no_bit(threads, rng):
    src, results = (rng.random((300, 600), "f"), rng.random((600, 200), "f")), []
    for count in 1, 3:
        threads(count)
        results.append(matmul.op(src, matmul.Param()))
    assert np.array_equal(*results)


def test_blocks_beyond_the_first_stay_in_bounds(device):
    param = matmul.Param(transpose_a=True, transpose_b=True)
    for kernel in testing.kernels(device, "gemm"):
        case = testing.Case(param, ((2, 270, 253), (263, 270)), "float16")
        testing.Checker().check(kernel, device, case)


@pytest.mark.parametrize(
    ("shapes", "settings", "error", "message"),
    [
        (((2, 3), (4, 2)), {}, ValueError, "has 3 columns"),
        (((2, 2, 3), (3, 3, 2)), {}, ValueError, "must broadcast"),
        (((), (3,)), {}, ValueError, "must each have an axis"),
        (((2, 2),), {}, ValueError, "src must be a and b"),
        (((2, 2), (2, 2)), {"transpose_a": (0, 2, 1)}, ValueError, "3 axes of transpose_a"),
        (((2, 2), (2, 2)), {"transpose_b": (0, 0)}, ValueError, "each axis once"),
        (((2, 2), (2, 2)), {"transpose_b": 1}, TypeError, "True, False or a sequence"),
        (((2, 2), (2, 2)), {"scale": np.nan}, ValueError, "scale must be finite"),
        (((2, 2), (2, 2)), {"dtype": "int32"}, ValueError, "dtype must be one of"),
        (((2, 2), (2, 2)), {"dtype": "float64"}, opkernels.UnsupportedError, "not float64"),
        (((2, 1) * 6, (1, 2) * 5 + (1, 1)), {}, opkernels.UnsupportedError, "at most 8 batch axes"),
    ],
)
def test_bad_arguments(shapes, settings, error, message):
    with pytest.raises(error, match=message):
        matmul.plan(shapes, "float32", matmul.Param(**settings))


def test_operands_need_one_float_dtype():
    with pytest.raises(TypeError, match="one dtype"):
        matmul.op((np.ones(2, "f"), np.ones(2, "e")), matmul.Param())
    with pytest.raises(TypeError, match="a must have dtype"):
        matmul.op((np.ones(2, "i"), np.ones(2, "i")), matmul.Param())
