"""Each pass leaves what a program computes as it was, and does what it is for."""

import collections
import itertools
import random

import numpy as np
import pytest

from opkernels import net
from opkernels._backends.host import REFERENCE
from opkernels._core import dtypes
from opkernels._core.tensor import TensorSpec
from opkernels.net import passes
from opkernels.net.execution.executor import Executor
from opkernels.net.execution.schedule import Schedule
from opkernels.net.graph import Graph, Input, Node
from opkernels.net.lowering import constants, lowered

PASSES = [
    passes.recognise_activations,
    passes.channels_last,
    lambda program: passes.fuse_convolutions(program, passes.ParamCache()),
    passes.join_chains,
    lambda program: passes.placed(program, 1),
]
SHAPE = (2, 4, 6, 7)


def run(program, x):
    return Executor(REFERENCE).run(
        Schedule(program, REFERENCE, {}), dict.fromkeys(program.inputs, x), None
    )


def lower(graph, x):
    return lowered(graph, {"x": TensorSpec.of(x)}, dtypes.of(x.dtype)).program(graph.outputs)


def random_graph(seed):
    """Layers read recent tensors, so that some have one reader and some several."""
    draw, builder, names = (
        random.Random(seed),
        net.Builder(seed=seed),
        map("c{}".format, itertools.count()),
    )
    made, values = [builder.input("x", (None, *SHAPE[1:]))], np.random.default_rng(seed).normal

    def like(x, axes=slice(None)):
        return draw.choice([y for y in made if y.shape[axes] == x.shape[axes]][-4:])

    def conv(x):
        size, channels = draw.choice([1, 3]), draw.choice([4, 4, 8, 3, 1])
        return x.conv(next(names), channels, size, padding=size // 2, bias=draw.random() < 0.5)

    def there_and_back(x):
        pooled = x.max_pool(2)
        return pooled.relu().unpool(pooled)

    def cross_stage(x):
        """This is YOLO's block: half of the channels go through a residual branch."""
        both = x.conv(next(names), 16).silu()
        halves = both.slice(0, 8), both.slice(8, 16)
        branch = halves[1].conv(next(names), 8, 3, padding=1).silu() + draw.choice(halves)
        return draw.choice(halves).concat(halves[1], branch)

    def dense_block(x):
        features = [x.conv(next(names), 8)]
        for _ in range(2):
            joined = features[0].concat(*features[1:])
            features.append(joined.batch_norm().relu().conv(next(names), 8))
        return features[0].concat(*features[1:])

    layers = [
        *[conv] * 6,
        *[lambda x: x + like(x), lambda x: like(x) + x, net.Layer.batch_norm, net.Layer.relu] * 2,
        *[lambda x: x.concat(like(x, slice(2, 4)), conv(x))] * 2,
        net.Layer.prelu, net.Layer.silu, net.Layer.lrn, net.Layer.softmax, there_and_back,
        lambda x: x.clip(0, draw.choice([1, 6])),
        *[cross_stage, dense_block, lambda x: x.slice(x.shape[1] // 2, x.shape[1])],
        lambda x: x.leaky_relu(0.1),
        lambda x: x * like(x).tanh(),
        lambda x: x * values(size=draw.choice([(), (x.shape[1], 1, 1), x.shape[2:], x.shape[3:]])),
        lambda x: x + values(size=draw.choice([(), (x.shape[1], 1, 1), x.shape[1:]])),
        lambda x: x * conv(x.global_average_pool()).slice(0, 1).sigmoid(),
        lambda x: x.concat(x.relu(), axis=3).slice(1, 1 + x.shape[3], axis=3),
        lambda x: x.pad([(0, 0), (0, 0), (1, 1), (2, 0)]).conv(next(names), 4, 3),
        lambda x: x.pad([(0, 0), (1, 0), (0, 0), (0, 0)], mode=draw.choice(["constant", "edge"])),
        lambda x: x.transpose((0, 2, 3, 1)).tanh().transpose((0, 3, 1, 2)),
        lambda x: x.transpose((0, 1, 3, 2)),
        lambda x: x.tanh().concat(x.relu(), x, axis=2).slice(2, 2 + x.shape[2], axis=2),
        lambda x: x.average_pool(3, 1, padding=1),
        lambda x: x.conv_transpose(next(names), 4, 2, stride=2).batch_norm().max_pool(2),
        lambda x: x.conv(next(names), 4).depth_to_space(2).resize(0.5, method="linear"),
    ]  # fmt: skip
    for _ in range(12):
        made.append(draw.choice(layers)(made[-1] if draw.random() < 0.8 else draw.choice(made)))
    hidden = made[-1].dense("hidden", 5).batch_norm().relu()
    return builder.graph(hidden.dense("last", 5).add(hidden).relu(), *draw.sample(made, 2))


@pytest.mark.parametrize("seeds", [range(75), range(75, 150)], ids=str)
def test_each_pass_keeps_the_results(seeds, rng):
    x, changed = rng.standard_normal(SHAPE), collections.Counter()
    for seed in seeds:
        program = lower(random_graph(seed), x)
        before = run(program, x)
        for i, apply in enumerate(PASSES):
            steps, program = program.steps, apply(program)
            changed[i] += len(steps) != len(program.steps)
            for name, result in run(program, x).items():
                np.testing.assert_allclose(
                    result, before[name], 1e-9, 1e-9, err_msg=f"{seed=}, pass {i}"
                )
    assert min(changed.values()) > len(seeds) / 5


def test_random_graphs_agree_with_onnx_runtime(device, rng, oracle):
    x = rng.standard_normal(SHAPE, np.float32)
    for graph in map(random_graph, range(30)):
        results, wanted = net.compile(graph, device)(x), oracle(graph, x)
        for name in wanted:
            np.testing.assert_allclose(results[name], wanted[name], 1e-4, 1e-4, strict=True)


@pytest.mark.sample(opencl={"dtype": []})
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_random_graphs_in_16_bits(device, rng, dtype):
    x = rng.standard_normal(SHAPE, np.float32)
    for graph in map(random_graph, range(30, 50)):
        if all(node.op != "MaxUnpool" for node in graph.nodes):  # Rounding can move a maximum.
            results = net.compile(graph, device, dtype=dtype)(x)
            for name, wanted in net.compile(graph, "reference")(x).items():
                bound = 10 * dtypes.of(dtype).limits.eps * np.linalg.norm(wanted)
                assert np.linalg.norm(results[name] - wanted) <= bound


def launches(graph, device="reference", **settings):
    rows = net.compile(graph, device, **settings).profile().rows
    return [(row.layer, row.operator) for row in rows]


def test_what_is_left_of_a_small_network(small):
    assert launches(small) == [
        ("stem", "transpose"), ("stem", "conv2d"), ("inner", "conv2d"), ("left", "conv2d"),
        ("b/maxpool", "pool"), ("joined/globalaveragepool", "pool"), ("logits", "conv2d"),
        ("prob", "softmax"), ("prob", "transpose"),
    ]  # fmt: skip


def test_pruning_keeps_a_fused_layer_that_is_asked_for(small, rng):
    assert [operator for _, operator in launches(small, outputs="a")] == [
        "transpose",
        "conv2d",
        "transpose",
    ]
    x = rng.standard_normal((1, 3, 20, 24))
    results = net.compile(small, "reference", dtype="float64", outputs=["stem", "a", "prob"])(x)
    assert results["stem"].min() < 0 == results["a"].min()
    np.testing.assert_allclose(
        results["prob"], net.compile(small, "reference", dtype="float64")(x), 1e-12
    )


def test_a_chain_is_one_launch():
    builder = net.Builder()
    x = builder.input("x", SHAPE)
    operators = [
        operator for _, operator in launches(builder.graph((x.batch_norm().relu() + 1).tanh()))
    ]
    assert operators == ["transpose", "elementwise", "transpose"]


def test_folding_constants_keeps_the_results(rng):
    def node(op, *inputs, **attributes):
        return Node(op, op, inputs, (op,), attributes)

    nodes = (
        node("Transpose", "w", perm=(1, 0)),
        node("Cos", "Transpose"),
        node("MatMul", "x", "Cos"),
    )
    weight, x = rng.standard_normal((3, 7)), rng.standard_normal(SHAPE)
    graph = Graph("g", {"x": Input(SHAPE)}, ("MatMul",), nodes, {"w": weight})
    folded = constants.folded(graph)
    assert [node.op for node in folded.nodes] == ["MatMul"]
    for each in graph, folded:
        np.testing.assert_allclose(run(lower(each, x), x)["MatMul"], x @ np.cos(weight.T), 1e-9)
