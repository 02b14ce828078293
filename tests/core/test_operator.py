"""An operator that is defined in one place runs on every device, in the checker and in networks."""

import numpy as np
import pytest

import opkernels
from opkernels import net, testing, unpool
from opkernels._core.param import BaseParam
from opkernels._kernels import strided
from opkernels._kernels.strided import Copy, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register
from opkernels.net.graph import Graph, Input, Node
from opkernels.net.lowering.context import RULES, Rule


class Param(BaseParam):
    """It gives the even and the odd elements along the last axis."""

    def __init__(self):
        self._freeze()

    def _problem(self, src):
        *outer, size = src.shape
        shapes = [(*outer, (size + 1 - i) // 2) for i in (0, 1)]
        steps = [1] * len(outer) + [2]
        copies = [
            Copy(
                shape,
                (
                    StridedView.through(shape, array=i),
                    StridedView.through(src.shape, [0] * len(outer) + [i], steps),
                ),
            )
            for i, shape in enumerate(shapes)
        ]
        return strided.problem([src], shapes, copies)


op, plan = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE)
).entry_points()
X = np.arange(2 * 4 * 3 * 7, dtype=np.float32).reshape(2, 4, 3, 7)


def test_two_outputs(any_device):
    even, odd = op(X, Param(), any_device)
    assert np.array_equal(even, X[..., ::2])
    assert np.array_equal(odd, X[..., 1::2])
    made = plan(X.shape, X.dtype, Param(), any_device)
    assert made.out_shape == ((2, 4, 3, 4), (2, 4, 3, 3))
    out = opkernels.to_device((0 * even, 0 * odd), any_device)
    assert made(opkernels.to_device(X, any_device), out=out) is out
    assert np.array_equal(opkernels.to_host(out[1]), odd)
    with pytest.raises(ValueError, match="out must have shape"):
        made(X, out=even)


def test_two_tensors():
    torch = pytest.importorskip("torch")
    _, odd = op(torch.tensor(X), Param())
    assert torch.equal(odd, torch.tensor(X[..., 1::2]))


def test_the_checker_takes_it(device):
    kernel = testing.kernels(device, "strided")[0]
    testing.Checker().check(kernel, device, testing.Case(Param(), X.shape, "float32", pitch=1))


def test_a_network_gives_it_the_axes_as_written(any_device, monkeypatch):
    """It declares no layout rule, and follows a layer that runs in NHWC."""
    monkeypatch.setitem(RULES, "Unzip", Rule(lambda c: c.apply_all(Param(), c.x), data=1))
    nodes = (
        Node("MaxPool", "pool", ("x",), ("same",), {"kernel_shape": (1, 1)}),
        Node("Unzip", "unzip", ("same",), ("even", "odd"), {}),
        Node("Concat", "join", ("odd", "even"), ("y",), {"axis": 3}),
    )
    model = net.compile(Graph("g", {"x": Input(X.shape)}, ("y",), nodes, {}), any_device)
    assert np.array_equal(model(X), np.concatenate([X[..., 1::2], X[..., ::2]], 3))


def test_each_input_has_its_own_dtypes():
    with pytest.raises(TypeError, match="indices must have dtype int64, not float32"):
        unpool.op((X, X), unpool.Param(2))
    with pytest.raises(ValueError, match="src must be values and indices, not 1 array"):
        unpool.op(X, unpool.Param(2))
    assert unpool.plan([X.shape] * 2, ["float16", "int64"], unpool.Param(2)).out_shape[2:] == (
        6,
        14,
    )
