"""The operators round convolution against PyTorch and NumPy, which share no table with them."""

import numpy as np
import pytest

from opkernels import (
    concat,
    conv_transpose,
    dense,
    depth_to_space,
    elementwise,
    interpolate,
    lrn,
    pad,
    pool,
    softmax,
    transpose,
    unpool,
)
from opkernels import slice as slicing

torch = pytest.importorskip("torch")
functional = torch.nn.functional
RNG = np.random.default_rng(0)
X = torch.tensor(RNG.standard_normal((2, 12, 9, 11), np.float32))
WEIGHT, BIAS = (
    torch.tensor(RNG.standard_normal(shape, np.float32)) for shape in [(12, 3, 3, 4), 6]
)
WINDOW = {"stride": (2, 3), "padding": 1, "ceil_mode": True}
SPARSE = {
    "stride": (2, 3),
    "padding": (1, 0),
    "output_padding": (1, 2),
    "dilation": (2, 1),
    "groups": 2,
}

WITH_A_LAYOUT = {
    "max": (
        pool,
        ("max", 3),
        WINDOW | {"dilation": 2},
        functional.max_pool2d(X, 3, **WINDOW, dilation=2),
    ),
    "mean": (
        pool,
        ("average", 3),
        WINDOW,
        functional.avg_pool2d(X, 3, **WINDOW, count_include_pad=False),
    ),
    "padded mean": (
        pool,
        ("average", 3),
        WINDOW | {"count_padding": True},
        functional.avg_pool2d(X, 3, **WINDOW),
    ),
    "global": (pool, ("average",), {}, X.mean((2, 3), keepdim=True)),
    "transposed": (
        conv_transpose,
        (WEIGHT, BIAS),
        SPARSE,
        functional.conv_transpose2d(X, WEIGHT, BIAS, **SPARSE),
    ),
    "shuffle": (depth_to_space, (2,), {"order": "CRD"}, functional.pixel_shuffle(X, 2)),
    "linear": (interpolate, ((20, 7),), {}, functional.interpolate(X, (20, 7), mode="bilinear")),
    "cubic": (
        interpolate,
        ((20, 7),),
        {"method": "cubic", "coordinates": "align_corners"},
        functional.interpolate(X, (20, 7), mode="bicubic", align_corners=True),
    ),
    "nearest": (
        interpolate,
        (),
        {"scale": 1.5, "method": "nearest", "coordinates": "asymmetric", "rounding": "floor"},
        functional.interpolate(X, scale_factor=1.5),
    ),
}
OTHERS = {
    "softmax": (softmax, softmax.Param(1), X, X.softmax(1)),
    "log softmax": (softmax, softmax.Param(log=True), X * 50, (X * 50).log_softmax(-1)),
    "lrn": (
        lrn,
        lrn.Param(5, alpha=2, beta=0.6, bias=3),
        X,
        functional.local_response_norm(X, 5, 2, 0.6, 3),
    ),
    "dense": (
        dense,
        dense.Param(X[0, 0, :6], BIAS, activation="relu"),
        X,
        functional.linear(X, X[0, 0, :6], BIAS).relu(),
    ),
    "one row": (dense, dense.Param(X[0, 0]), X[1, 1, 1].relu(), X[0, 0] @ X[1, 1, 1].relu()),
    "concat": (
        concat,
        concat.Param(-2),
        (X, X[:, :, :0], -X[:, :, 2:]),
        torch.cat([X, -X[:, :, 2:]], 2),
    ),
    "slice": (slicing, slicing.Param(np.s_[:, 9:2:-3, 1:]), X, X.numpy()[:, 9:2:-3, 1:]),
    "transpose": (transpose, transpose.Param((3, 0, 2, 1)), X, X.permute(3, 0, 2, 1)),
    "scale and shift": (
        elementwise,
        elementwise.Param("multiply", "add", ("clip", -1, 2)),
        (X, X[0, :, :1, :1], X[0, 0]),
        (X * X[0, :, :1, :1] + X[0, 0]).clip(-1, 2),
    ),
    "prelu": (
        elementwise,
        elementwise.Param("prelu"),
        (X, X[0, :, :1, :1]),
        functional.prelu(X, X[0, :, 0, 0]),
    ),
    **{
        mode: (pad, pad.Param(widths, mode=mode), X, np.pad(X, widths, mode))
        for mode in ("constant", "edge", "reflect", "wrap")
        for widths in [[(0, 0), (1, 0), (0, 0), (2, 25)]]
    },
}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", WITH_A_LAYOUT)
def test_with_a_layout(any_device, name, layout):
    operator, arguments, settings, wanted = WITH_A_LAYOUT[name]
    axes = ["NCHW".index(axis) for axis in layout]
    y = operator.op(
        X.permute(axes), operator.Param(*arguments, **settings, layout=layout), any_device
    )
    torch.testing.assert_close(y, wanted.permute(axes), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", OTHERS)
def test_the_others(any_device, name):
    operator, param, src, wanted = OTHERS[name]
    np.testing.assert_allclose(operator.op(src, param, any_device), wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_indices_and_unpooling(any_device, layout):
    """With ties, and windows that overlap."""
    x, axes, window = (
        X.round(),
        ["NCHW".index(axis) for axis in layout],
        {"stride": 2, "padding": 1},
    )
    pooled, indices = functional.max_pool2d(x, 3, **window, return_indices=True)
    found = pool.op(x.permute(axes), pool.Param("argmax", 3, **window, layout=layout), any_device)
    assert torch.equal(found, (indices + 99 * torch.arange(24).reshape(2, 12, 1, 1)).permute(axes))
    y = unpool.op(
        (pooled.permute(axes), found), unpool.Param(3, **window, layout=layout), any_device
    )
    assert torch.equal(y, functional.max_unpool2d(pooled, indices, 3, **window).permute(axes))


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu", "hard_swish", "exp"])
def test_functions_over_the_whole_range(any_device, name):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 999), np.linspace(0, 110, 9999), [np.inf, np.nan]]
    )
    x = torch.tensor(np.float32([sizes, -sizes]))
    wanted = getattr(torch if name == "exp" else functional, name.replace("_", ""))(
        x.double()
    ).float()
    torch.testing.assert_close(
        elementwise.op(x, elementwise.Param(name), any_device),
        wanted,
        rtol=1e-6,
        atol=1e-36,
        equal_nan=True,
    )
