import gc
import pickle
import weakref

import numpy as np
import pytest

from opkernels import conv2d, conv_gemm

W = np.ones((4, 2, 3, 3), np.float32)
X = np.ones((1, 2, 5, 5), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": W[0, 0]}, ValueError, r"weight must have shape .* not \(3, 3\)"),
        ({"weight": W[:0]}, ValueError, "weight must have shape"),
        (
            {"weight": W.astype(np.int8)},
            TypeError,
            "weight must be an array of floats, not of int8",
        ),
        ({"weight": W.astype(complex)}, TypeError, "complex"),
        ({"weight": None}, TypeError, "weight"),
        ({"bias": np.ones(3)}, ValueError, r"bias must have shape \(4,\), not \(3,\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1, not 0"),
        ({"stride": 1.5}, TypeError, "stride must be an integer, not 1.5"),
        ({"stride": True}, TypeError, "stride"),
        ({"dilation": (1, 2, 3)}, ValueError, "dilation must be an integer or a pair"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "full"}, ValueError, "padding must be .*same.* not 'full'"),
        ({"padding": (1, 1, 1, 1)}, ValueError, r"\(top, bottom\), \(left, right\)"),
        ({"groups": 3}, ValueError, "groups must divide the 4 output channels"),
        ({"activation": "add"}, ValueError, "activation must be one of .* not 'add'"),
        ({"activation": ("add",)}, ValueError, "activation must be a function of one value"),
        ({"activation": ("clip", 0)}, ValueError, "'clip' cannot take 1 numbers"),
        ({"activation": "silu", "slope": 0.1}, ValueError, "slope needs"),
        ({"activation": "leaky_relu"}, ValueError, "needs a slope"),
        ({"activation": "leaky_relu", "slope": [1, 2]}, ValueError, "slope must be one value"),
        ({"activation": "relu", "slope": 0.1}, ValueError, "slope needs"),
        ({"layout": "HWC"}, ValueError, "layout must be one of"),
        ({"precision": "tf32"}, ValueError, "precision must be one of"),
        ({"quant": object()}, TypeError, "quant must be made by conv2d.Quant"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        conv2d.Param(**{"weight": W} | arguments)


@pytest.mark.parametrize(
    ("src", "error", "message"),
    [
        (X[0], ValueError, "four axes"),
        (X[:, :1], ValueError, "must have 2 channels"),
        (X[..., :2], ValueError, "5×2 with its padding.* 3×3"),
        (X[..., :0], ValueError, "at least one pixel"),
        (X.astype(np.int32), TypeError, "int32"),
        (X.astype(">f4"), TypeError, ">f4"),
        (X.tolist(), TypeError, "src must be a NumPy, .* not list"),
        ([X, X], TypeError, "one array"),
    ],
)
def test_bad_sources(src, error, message):
    with pytest.raises(error, match=message):
        conv2d.op(src, conv2d.Param(W))


@pytest.mark.parametrize(
    ("padding", "stride", "size"),
    [
        ("valid", 1, (3, 3)), (1, 1, (5, 5)), ((0, 2), 1, (3, 7)), (((1, 0), (2, 3)), 1, (4, 8)),
        ("same", 1, (5, 5)), ("same", 2, (3, 3)), ("same", (4, 5), (2, 1)),
    ],
)  # fmt: skip
def test_forms_of_padding(padding, stride, size):
    assert (
        conv2d.op(X, conv2d.Param(W, padding=padding, stride=stride), "reference").shape[2:] == size
    )


def test_the_odd_pixel_of_same_padding_goes_last():
    x = np.array([[[[1, 2, 3]]]], np.float32)
    assert conv2d.op(x, conv2d.Param([[[[1, 10]]]], padding="same")).ravel().tolist() == [21, 32, 3]


def test_a_param_is_immutable_and_owns_its_weights():
    weight = W.copy()
    param = conv2d.Param(weight)
    weight[...] = 0
    assert conv2d.op(X, param).min() == 18
    with pytest.raises(AttributeError, match="immutable"):
        param.stride = (2, 2)
    with pytest.raises(ValueError, match="read-only"):
        param.weight[0] = 0


def test_a_used_param_pickles():
    param = conv2d.Param(W, [1, 2, 3, 4], activation="leaky_relu", slope=0.5)
    expected = conv2d.op(-X, param)
    op, copy = pickle.loads(pickle.dumps((conv2d.op, param)))
    assert np.array_equal(op(-X, copy), expected)
    assert not copy.weight.flags.writeable


def test_plans_are_cached_bounded_and_die_with_the_param(device):
    param = conv2d.Param(W)
    assert conv2d.plan(X.shape, "float32", param, device) is conv2d.plan(
        X.shape, X.dtype, param, device
    )
    plans = [
        weakref.ref(conv2d.plan((1, 2, 5, n), "float32", param, device)) for n in range(3, 103)
    ]
    assert sum(plan() is not None for plan in plans) == 64
    gc.disable()
    try:
        del param
        assert all(plan() is None for plan in plans)
    finally:
        gc.enable()


def test_one_param_serves_every_algorithm():
    assert conv_gemm.Param is conv2d.Param
    assert np.array_equal(conv_gemm.op(X, conv2d.Param(W)), np.full((1, 4, 3, 3), 18))
