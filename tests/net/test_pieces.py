"""A batch is cut into pieces only if they give the whole batch's results."""

import math

import numpy as np
import onnx
import pytest

from opkernels import net
from opkernels._backends.host import REFERENCE
from opkernels.net.execution import overlap, pieces
from tests.net.random_graphs import RandomGraph


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(pieces, "MIN_PIECE_BYTES", 1)


def overlap_of(graph, inputs, hidden=math.inf):
    """Return how the batch is cut, after checking that its pieces give the same results.

    The copy takes as long as `hidden` steps.
    """
    wanted = net.compile(graph, "reference")(inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(REFERENCE, "streams", 2)
        patch.setattr(overlap, "_microseconds", lambda *_: 1 / hidden)
        patch.setattr(overlap, "BUS_RATE", sum(x.nbytes for x in inputs.values()))
        results = (model := net.compile(graph, "reference"))(inputs)
    if not isinstance(wanted, dict):
        results, wanted = {"": results}, {"": wanted}
    for name, y in wanted.items():
        np.testing.assert_allclose(results[name], y, 1e-6, 1e-6, err_msg=name, strict=True)
    return next(iter(model._executor._overlaps.values()))


@pytest.mark.parametrize("hidden", [math.inf, 2])
def test_random_graphs(monkeypatch, hidden):
    monkeypatch.setattr(pieces, "ALIGNMENT", 1)
    cut = []
    for graph in map(RandomGraph, range(60)):
        inputs = {name: graph.values[name][0] for name in graph.inputs}
        cut += filter(None, [overlap_of(net.load(graph.model), inputs, hidden)])
    assert len(cut) > 15
    assert hidden == math.inf or sum(bool(each.rest) for each in cut) > 5


def parsed(body, batch=4):
    return net.load(onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]> g (float[{batch}, 4, 4, 4] x) => (y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64 first = {{0}},
         int64[1] before = {{-9}}, int64[8] shift = {{1, 0, 0, 0, -1, 0, 0, 0}},
         int64[2] square = {{16, 16}}, float[4, 1, 1, 1] each = {{1, 2, 3, 4}}> {{ {body} }}
    """))  # fmt: skip


@pytest.mark.parametrize(("hidden", "steps"), [(2, 2), (3, 4), (math.inf, 4)])
def test_the_pieces_stop_at_a_joint_once_the_copy_is_hidden(rng, hidden, steps):
    """The second softmax is no joint, as its input is needed again. The last one mixes images."""
    body = (
        "a = Softmax<axis = 1>(x) b = Softmax<axis = 2>(a) c = Add(a, b) y = Softmax<axis = 0>(c)"
    )
    found = overlap_of(parsed(body, 19), {"x": rng.random((19, 4, 4, 4), np.float32)}, hidden)
    assert [piece.program.inputs["x"].shape[0] for piece in found.pieces] == [2, 2, 4, 4, 7]
    assert len(found.pieces[0].tasks) == steps


@pytest.mark.parametrize(
    ("body", "is_apart"),
    [
        ("y = Softmax<axis = 1>(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("y = Softmax<axis = -4>(x)", False),
        ("m = ReduceMean(x, one) y = Sub(x, m)", True),
        ("m = ReduceMean(x, zero) y = Sub(x, m)", False),
        ("m = ReduceMean<keepdims = 0>(x) y = Neg(m)", False),
        ("m = ReduceMean<keepdims = 0>(x) r = Neg(m) y = Sub(x, r)", False),
        ("y = Slice(x, zero, zero, one)", False),
        ("y = CumSum(x, first)", False),
        ("y = Transpose<perm = [1, 0, 2, 3]>(x)", False),
        ("y = Concat<axis = 0>(x, x)", False),
        ("y = Slice(x, last, before, zero, last)", False),
        ("y = Slice(x, last, before, one, last)", True),
        ("y = Pad(x, shift)", False),
        ("y = Add(x, each)", False),
        ("y = MatMul(x, x)", True),
        ("m = Reshape(x, square) y = MatMul(m, m)", False),
        ("m = Reshape(x, square) y = Softmax<axis = 1>(m)", True),
        ("m, i = MaxPool<kernel_shape = [2, 2]>(x) y = Cast<to = 1>(i)", False),
    ],
)
def test_steps_that_mix_images(rng, body, is_apart):
    found = overlap_of(parsed(body), {"x": rng.random((4, 4, 4, 4), np.float32)})
    assert (found is not None and found.rest is None) == is_apart
