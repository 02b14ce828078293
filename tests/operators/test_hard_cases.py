"""Small inputs that other libraries got wrong, and arguments that must be refused."""

import pickle

import numpy as np
import pytest

import opkernels
from opkernels import (
    concat,
    conv_transpose,
    cumsum,
    dense,
    depth_to_space,
    elementwise,
    group_norm,
    interpolate,
    layer_norm,
    lrn,
    pad,
    pool,
    reduce,
    softmax,
    transpose,
    unpool,
)
from opkernels import slice as slicing


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("side", [64, 7])
def test_a_float16_mean_does_not_stall(any_device, layout, side):
    ones = np.ones((1, 1, side, side) if layout == "NCHW" else (1, side, side, 1), np.float16)
    assert pool.op(ones, pool.Param("average", layout=layout), any_device).tolist() == [[[[1]]]]


@pytest.mark.parametrize(("kind", "wanted"), [("max", 4), ("average", 2.5), ("argmax", 3)])
def test_ceil_mode_adds_no_empty_window(any_device, kind, wanted):
    param = pool.Param(kind, 3, stride=3, padding=1, ceil_mode=True)
    assert pool.op(np.float32([[[[1, 2], [3, 4]]]]), param, any_device).tolist() == [[[[wanted]]]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_max_pooling_keeps_a_nan(any_device, dtype):
    x = np.array([[[[0, np.nan], [np.nan, 0], [-np.inf, -np.inf]]]], dtype)
    np.testing.assert_array_equal(
        pool.op(x, pool.Param("max", (1, 2)), any_device).ravel(), [np.nan, np.nan, -np.inf]
    )
    assert pool.op(x, pool.Param("argmax", (1, 2)), any_device).ravel().tolist() == [1, 2, 4]


def test_half_pixel_centres(any_device):
    y = interpolate.op(np.float32([[[[0, 10, 20, 30]]]]), interpolate.Param((1, 2)), any_device)
    assert y.ravel().tolist() == [5, 25]


def test_a_transposed_convolution_spreads_a_nan_only_through_its_taps(any_device):
    x = np.zeros((1, 1, 5, 5), np.float32)
    x[0, 0, 2, 2] = np.nan
    y = conv_transpose.op(x, conv_transpose.Param(np.ones((1, 1, 3, 3)), stride=2), any_device)
    assert np.isnan(y).sum() == 9


def test_a_long_softmax_sums_to_one(any_device, rng):
    y = softmax.op(rng.standard_normal(1 << 20, np.float32), softmax.Param(), any_device)
    assert y.sum(dtype=float) == pytest.approx(1, abs=1e-6)


def test_a_row_of_zeros_gives_the_bias(any_device):
    y = dense.op(np.zeros((1, 300), np.float32), dense.Param(np.ones((2, 300)), [1, 2]), any_device)
    assert y.tolist() == [[1, 2]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_padding_an_empty_array_reads_nothing(any_device, dtype):
    y = pad.op(np.empty((0, 3), dtype), pad.Param([(1, 1), (0, 0)], value=2), any_device)
    assert y.tolist() == [[2, 2, 2]] * 2


EACH = [
    (pool, pool.Param("max", 2)),
    (interpolate, interpolate.Param(5)),
    (conv_transpose, conv_transpose.Param(np.ones((4, 2, 2, 2)))),
    (dense, dense.Param(np.ones((5, 4)))),
    (lrn, lrn.Param()),
    (reduce, reduce.Param("mean", 1)),
    (cumsum, cumsum.Param()),
    (layer_norm, layer_norm.Param()),
    (group_norm, group_norm.Param(2)),
    (softmax, softmax.Param()),
    (elementwise, elementwise.Param("relu")),
    (concat, concat.Param(1)),
    (slicing, slicing.Param(np.s_[:, 1:])),
    (pad, pad.Param([(0, 0), (1, 1), (0, 0), (0, 0)])),
    (transpose, transpose.Param((1, 0, 2, 3))),
    (depth_to_space, depth_to_space.Param(2)),
]


@pytest.mark.parametrize(("operator", "param"), EACH, ids=lambda o: getattr(o, "__name__", ""))
def test_what_every_operator_promises(device, operator, param, rng):
    x = rng.standard_normal((2, 4, 4, 8), np.float32)
    wanted = operator.op(x[..., ::2].copy(), pickle.loads(pickle.dumps(param)), device)
    out = opkernels.to_device(np.zeros_like(wanted), device)
    assert operator.op(opkernels.to_device(x, device)[..., ::2], param, out=out) is out
    assert np.array_equal(opkernels.to_host(out), wanted)
    assert operator.op(x[:0, ..., :4], param, device).size == 0
    with pytest.raises(TypeError, match="float32 or float16"):
        operator.op(x[..., :4].astype(np.complex64), param, device)
    if operator.__name__.endswith(("conv_transpose", "dense")):
        wide = (
            operator.op(x[..., :4].astype(float), param, each) for each in (device, "reference")
        )
        np.testing.assert_allclose(*wide, atol=1e-13)
        return
    with pytest.raises(opkernels.UnsupportedError, match="float64"):
        operator.op(x[..., :4].astype(float), param, device)


X = np.zeros((1, 3, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pool.Param("mean", 2), "kind must be one of"),
        (lambda: pool.Param("max", padding=1), "global pooling takes no padding"),
        (lambda: pool.op(X, pool.Param("max", 5)), "4 pixels high with its padding"),
        (lambda: pool.op(X[0], pool.Param("max")), "four axes"),
        (lambda: unpool.op(X, unpool.Param(2)), "values and indices"),
        (lambda: unpool.op((X, X), unpool.Param(2)), "dtype int64"),
        (lambda: pool.op(X.astype(np.uint8), pool.Param("max")), "must have dtype float32"),
        (lambda: interpolate.Param(), "a size or a scale"),
        (lambda: interpolate.op(X, interpolate.Param(scale=0.1)), "leaves nothing"),
        (
            lambda: conv_transpose.op(X, conv_transpose.Param(np.ones((2, 1, 1, 1)))),
            "must have 2 channels",
        ),
        (lambda: conv_transpose.Param(np.ones((2, 1, 1, 1)), padding="same"), "in pixels"),
        (lambda: dense.op(X, dense.Param(np.ones((2, 5)))), "must have size 5"),
        (lambda: lrn.Param(bias=0), "bias must be finite and at least"),
        (lambda: softmax.op(X, softmax.Param(4)), "axis 4 is out of range"),
        (lambda: elementwise.Param("gleu"), "a function must be one of"),
        (lambda: elementwise.Param(("clip", 0)), "cannot take 1 numbers"),
        (lambda: elementwise.Param(*["add"] * 4), "not 4 over 5"),
        (lambda: elementwise.op(X, elementwise.Param("add")), "must be 2 arrays"),
        (lambda: elementwise.op((X, X[..., :3]), elementwise.Param("add")), "broadcast"),
        (lambda: concat.op((X, X[..., :3]), concat.Param(1)), "only along axis 1"),
        (lambda: slicing.Param(np.s_[0, :]), "only slices"),
        (lambda: pad.op(X, pad.Param([(1, 1)])), "must have 1 axes"),
        (lambda: pad.op(X[0, 0, 0], pad.Param([(-4, 2)], mode="edge")), "leave nothing"),
        (lambda: transpose.Param((0, 0)), "each axis once"),
        (lambda: depth_to_space.op(X, depth_to_space.Param(2)), "multiple of 4 channels"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
