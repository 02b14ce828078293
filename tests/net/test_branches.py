"""Branches that run side by side give the same results in any order that their waits allow."""

import random

import numpy as np
import pytest

from opkernels import net
from opkernels._backends.host import REFERENCE
from tests.net.test_passes import SHAPE, random_graph


def shuffled(seed):
    """Return a `side_by_side` that takes the next launch from a random stream that is ready."""

    def side_by_side(launches, turns):
        def run():
            draw, left = random.Random(seed), list(range(len(turns)))
            while left:
                heads = {turns[i].stream: i for i in reversed(left)}.values()
                ready = [i for i in heads if not set(turns[i].waits) & set(left)]
                # The newest is the likeliest to overwrite what an older one still needs.
                left.remove(chosen := draw.choice([*ready, *[max(ready)] * 3]))
                launches[chosen]()

        return run

    return side_by_side


@pytest.fixture
def streams(monkeypatch):
    def use(seed):
        monkeypatch.setattr(REFERENCE, "streams", 3)
        monkeypatch.setattr("opkernels._backends.host.CPU.side_by_side", shuffled(seed))

    return use


def heads():
    builder = net.Builder()
    x, results = builder.input("x", SHAPE), []
    for level in range(3):
        x = x.conv(f"trunk{level}", 8, 3, padding=1).relu()
        results += [x.conv(f"{head}{level}", 8).relu().conv(f"{head}{level}.", 8) for head in "ab"]
    return builder.graph(results[0].concat(*results[1:]).tanh())


def streams_of(model, x):
    return {task.step.layer: task.turn.stream for task in model._schedule({"x": x}).body}


def test_any_order_gives_the_same_results(streams, rng):
    x, graphs = rng.standard_normal(SHAPE, np.float32), [heads(), *map(random_graph, range(60))]
    in_order, forked = [net.compile(graph, "reference")(x) for graph in graphs], 0
    for seed, (graph, wanted) in enumerate(zip(graphs, in_order, strict=True)):
        streams(seed)
        model = net.compile(graph, "reference")
        np.testing.assert_equal(model(x), wanted)
        forked += any(streams_of(model, x).values())
    assert forked > 20


def test_a_memory_limit_keeps_to_one_stream(streams, rng):
    streams(0)
    x = rng.standard_normal(SHAPE, np.float32)
    free, limited = (net.compile(heads(), "reference", memory_limit=n) for n in (None, 1 << 30))
    assert [set(streams_of(model, x).values()) for model in (free, limited)] == [{0, 1, 2}, {0}]


def test_heads_agree_with_the_reference(device, rng):
    x = rng.standard_normal(SHAPE, np.float32)
    model, wanted = net.compile(heads(), device), net.compile(heads(), "reference")(x)
    for _ in range(3):
        np.testing.assert_allclose(model(x), wanted, atol=1e-5)
