"""Reductions and norms stay accurate on hard inputs, and refuse bad ones by name."""

import ml_dtypes
import numpy as np
import pytest

import opkernels
from opkernels import cumsum, group_norm, layer_norm, pool, reduce, softmax


def test_a_bfloat16_sum_does_not_stall(device):
    ones = np.ones(512, ml_dtypes.bfloat16)
    assert reduce.op(ones, reduce.Param("sum"), device) == 512
    assert cumsum.op(ones, cumsum.Param(), device)[-1] == 512
    assert (softmax.op(ones, softmax.Param(), device) == 1 / 512).all()


def test_long_sums_do_not_drift(device):
    x = np.full((3_000_001, 1), 0.1, np.float32)
    np.testing.assert_allclose(reduce.op(x, reduce.Param("mean"), device), x[:1], 1e-6)
    exact = np.cumsum(x, 0, np.float64)
    np.testing.assert_allclose(cumsum.op(x, cumsum.Param(0), device), exact, 1e-6)


def test_a_float16_mean_whose_sum_overflows(device):
    x = np.full((1, 112, 112, 32), 60_000, np.float16)
    assert (pool.op(x, pool.Param("average", layout="NHWC"), device) == x[:, :1, :1]).all()


def test_integers_are_exact(any_device):
    x = np.int64([[2**53, 1, 2], [-7, 0, 0]])
    for kind, wanted in ("sum", [2**53 + 3, -7]), ("mean", [(2**53 + 3) // 3, -2]):
        assert reduce.op(x, reduce.Param(kind, 1), any_device).ravel().tolist() == wanted
    sides = np.int64([[3 * 10**8, 4 * 10**8], [3 * 10**8, 4 * 10**8 - 1]])
    assert reduce.op(sides, reduce.Param("l2", 1), any_device).ravel().tolist() == [5e8, 5e8 - 1]


@pytest.mark.parametrize(
    ("kind", "dtype", "wanted"),
    [
        ("sum", "float32", 0), ("prod", "float32", 1), ("max", "float32", -np.inf),
        ("mean", "float32", np.nan), ("log_sum_exp", "float32", -np.inf), ("mean", "int32", 0),
        ("min", "int32", 2**31 - 1), ("min", "bool", True),
    ],
)  # fmt: skip
def test_an_empty_axis(any_device, kind, dtype, wanted):
    result = reduce.op(np.zeros((2, 0, 3, 4), dtype), reduce.Param(kind, (1, 3)), any_device)
    np.testing.assert_array_equal(result, np.full((2, 1, 3, 1), wanted, dtype), strict=True)


def test_log_sum_exp_at_the_ends_of_the_range(any_device):
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, np.inf], [-1e30, 0], [np.nan, 0]])
    result = reduce.op(x, reduce.Param("log_sum_exp", 1), any_device).ravel()
    np.testing.assert_allclose(result, [1000 + np.log(2), -np.inf, np.inf, 0, np.nan], 1e-6)


@pytest.mark.parametrize("size", [96, 500_000])
def test_norms_survive_a_large_mean_and_a_spike(device, rng, size):
    x = rng.standard_normal((3, size), np.float32) + np.float32([[1e6], [0], [0]])
    x[1, 0], x[2] = 1e6, 1000.1
    exact = x - x.mean(1, np.float64, keepdims=True)
    exact /= np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    by_groups = group_norm.op(x.reshape(3, -1, 8), group_norm.Param(1), device).reshape(x.shape)
    for result in layer_norm.op(x, layer_norm.Param(), device), by_groups:
        np.testing.assert_allclose(result, exact, 3e-6, 3e-6)


@pytest.mark.parametrize("epsilon", [0, 1e-40])
def test_the_l2_norm_of_zeros_is_zero(any_device, epsilon):
    param = layer_norm.Param(kind="l2", epsilon=epsilon)
    assert not layer_norm.op(np.zeros((1, 5), np.float32), param, any_device).any()


def test_a_subnormal_norm_does_not_overflow(any_device):
    shares = np.float32([[0.125, 0, 0.375, -0.5, 0]])
    param = layer_norm.Param(kind="l1", epsilon=0)
    assert np.array_equal(layer_norm.op(np.ldexp(shares, -140), param, any_device), shares)


def test_the_thread_count_changes_no_bit(rng):
    x, before = rng.standard_normal((1, 112, 112, 32), np.float32), opkernels.get_num_threads()

    def results(threads):
        opkernels.set_num_threads(threads)
        mean = pool.op(x, pool.Param("average", layout="NHWC"))
        return mean.tobytes(), group_norm.op(x, group_norm.Param(4)).tobytes()

    try:
        assert results(1) == results(3)
    finally:
        opkernels.set_num_threads(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: reduce.op(x, reduce.Param("sum", (1, -1))), "must not repeat"),
        (lambda x: reduce.op(x, reduce.Param("sum", 2)), "axis"),
        (lambda x: reduce.op(x > 0, reduce.Param("sum")), "booleans have only"),
        (lambda x: reduce.op(x.astype(int), reduce.Param("log_sum_exp")), "needs a src of floats"),
        (lambda x: layer_norm.op(x, layer_norm.Param(np.ones(5))), "scale must broadcast"),
        (lambda x: layer_norm.Param(epsilon=-1), "epsilon must be"),
        (lambda x: layer_norm.Param(None), "scale must be numbers"),
        (lambda x: group_norm.op(x, group_norm.Param(4)), "4 groups must divide the 6"),
        (lambda x: group_norm.op(x[0], group_norm.Param(1)), "a batch and channels"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((2, 6), np.float32))
