"""A batch is cut into pieces only if they give the whole batch's results."""

import numpy as np
import onnx
import pytest

from opkernels import net
from opkernels._backends.cpu.copies import copy_bytes
from opkernels._backends.host import REFERENCE, aligned_empty
from opkernels.net.execution import pieces
from opkernels.net.execution.executor import Executor
from opkernels.net.execution.schedule import Schedule
from tests.net.random_graphs import RandomGraph


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(pieces, "MIN_PIECE_BYTES", 1)


def is_cut(graph, inputs):
    """Return whether the batch is cut, after checking that its pieces give the same results."""
    model = net.compile(graph, "reference")
    program, wanted = model._schedule(inputs).program, model(inputs)
    wanted = wanted if isinstance(wanted, dict) else dict.fromkeys(graph.outputs, wanted)
    sizes, results = pieces.sizes_of(program), []
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        part = {
            name: np.concatenate(np.split(x, sum(sizes))[end - size : end])
            for name, x in inputs.items()
        }
        schedule = Schedule(pieces.resized(program, size), REFERENCE, {})
        results.append(Executor(REFERENCE).run(schedule, part, None))
    for name, y in wanted.items() if sizes else ():
        joined = np.concatenate([result[name] for result in results])
        np.testing.assert_allclose(joined, y, 1e-6, 1e-6, err_msg=name, strict=True)
    return bool(sizes)


def test_random_graphs():
    cut = 0
    for graph in map(RandomGraph, range(60)):
        inputs = {name: graph.values[name][0] for name in graph.inputs}
        cut += is_cut(net.load(graph.model), inputs)
    assert cut > 15


@pytest.mark.parametrize(
    ("body", "is_apart"),
    [
        ("y = Softmax<axis = 1>(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("y = Softmax<axis = -4>(x)", False),
        ("m = ReduceMean(x, one) y = Sub(x, m)", True),
        ("m = ReduceMean(x, zero) y = Sub(x, m)", False),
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
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]> g (float[4, 4, 4, 4] x) => (y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64 first = {{0}},
         int64[1] before = {{-9}}, int64[8] shift = {{1, 0, 0, 0, -1, 0, 0, 0}},
         int64[2] square = {{16, 16}}, float[4, 1, 1, 1] each = {{1, 2, 3, 4}}> {{ {body} }}
    """)
    assert is_cut(net.load(model), {"x": rng.random((4, 4, 4, 4), np.float32)}) == is_apart


@pytest.mark.parametrize("size", [1, 64, 200_003])
@pytest.mark.parametrize("streams", [False, True])
def test_the_copy_that_stages_a_piece(rng, size, streams):
    src, dst = rng.integers(1, 256, size + 1, np.uint8)[1:], aligned_empty((size + 64,), np.uint8)
    dst[...] = 0
    copy_bytes(dst, src, streams)
    assert np.array_equal(dst, np.pad(src, (0, 64)))
