"""A model's memory stays level as its shapes change, and planning grows with its layers alone."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

from opkernels import net
from opkernels.net.execution import schedule_cache
from opkernels.net.graph import Graph, Input, Node


def held_after(model, shapes):
    """Return the bytes that stay allocated after calls with these shapes."""
    tracemalloc.start()
    try:
        for shape in shapes:
            model(np.ones(shape, np.float32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_weights_that_depend_on_the_shape(device):
    nodes = (
        Node("Conv", "c", ("x", "w"), ("c",), {}),
        Node("Shape", "s", ("x",), ("s",), {"start": 3}),
        Node("Cast", "f", ("s",), ("f",), {"to": 1}),
        Node("Div", "y", ("c", "f"), ("y",), {}),
    )
    constants = {"w": np.ones((512, 512, 1, 1), np.float32)}
    graph = Graph("g", {"x": Input((1, 512, 1, None))}, ("y",), nodes, constants)
    model, shapes = net.compile(graph, device), [(1, 512, 1, n) for n in range(1, 81)]
    for shape in shapes[::9]:  # This compiles the kernels.
        assert model(np.ones(shape, np.float32)) == pytest.approx(512 / shape[3], rel=1e-5)
    assert held_after(model, shapes) < 50 << 20  # Each width takes 2 MiB.


def test_packed_weights_are_shared_and_then_dropped(monkeypatch):
    builder = net.Builder()
    graph = builder.graph(builder.input("x", (1, 256, 8, 8)).conv("c", 256, 3, padding=1))
    shapes, weights = [(1, 256, n, n) for n in (2, 4, 5, 8, 10, 18, 24, 25, 30)], 256 * 256 * 9 * 4
    held_after(net.compile(graph), shapes)
    assert held_after(net.compile(graph), [(1, 256, 2, 2), (1, 256, 2, 3)]) < 1.5 * weights
    unlimited = held_after(net.compile(graph), [*shapes, (1, 256, 1, 2), (1, 256, 2, 1)])
    monkeypatch.setattr(schedule_cache, "SPARE_BYTES", 0)
    limited = held_after(net.compile(graph), [*shapes, (1, 256, 1, 2), (1, 256, 2, 1)])
    assert limited < 0.7 * unlimited


def residual(x, i):
    return (x.conv(f"a{i}", 4, 1).relu().conv(f"b{i}", 4, 1) + x).relu()


def deep(x, count):
    for i in range(count):
        x = residual(x, i)
    return x


def wide(x, count):
    return x.concat(*(residual(x, i) for i in range(count)))


@pytest.mark.parametrize("shape", [deep, wide])
def test_planning_grows_in_proportion_to_the_layers(shape):
    """It counts Python's calls, which do not vary as time does."""

    def calls(blocks):
        builder, count = net.Builder(), 0
        graph = builder.graph(shape(builder.input("x", (1, 4, 2, 2)), blocks))

        def tally(*event):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            net.compile(graph, "reference").memory()
        finally:
            sys.setprofile(None)
        return count

    calls(1)
    assert calls(400) < 10 * calls(50)
