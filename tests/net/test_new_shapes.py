"""A new shape is planned exactly as it would be from scratch, whatever came before, and cheaply."""

import gc
import os
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

from opkernels import conv2d, net
from opkernels._backends.cpu import target
from opkernels._core import dtypes, kernel
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._runtime.registry import problem_of
from opkernels.conv2d import choice
from opkernels.net import passes
from opkernels.net.execution import schedule, schedule_cache, shortlist
from opkernels.net.limits import Budget
from opkernels.net.lowering import constants, lowered
from opkernels.net.lowering.reuse import Lowerer
from opkernels.net.templates import Rewriter
from tests.net.onnx_text import parsed
from tests.net.random_graphs import RandomGraph

EVERY = bool(os.environ.get("OPKERNELS_TEST_ALL"))


def loaded(seed, folder):
    """Return a random graph in which the batch and both sides are free."""
    onnx.save(RandomGraph(seed).model, folder / "random.onnx")
    graph = net.load(folder / "random.onnx")
    free = {name: (None, given.shape[1], None, None) for name, given in graph.inputs.items()}
    return graph.select(inputs=free), graph


def shapes_for(declared, rng, count):
    """Sizes are often 1, equal to each other, or equal to a count of channels."""
    channels, sides = declared[1], [1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 32]
    for _ in range(count):
        batch, height, width = rng.choice([0, 1, 1, 1, 2, 2, 3, 4, 8]), *rng.choice(sides, 2)
        height, width = (1, 1) if rng.random() < 0.15 else (height, width)
        sizes = batch, channels, height, height if rng.random() < 0.3 else width
        keep = rng.random() < 0.5
        yield tuple(a if a and keep else int(b) for a, b in zip(declared, sizes, strict=True))


def plain(value):
    if isinstance(value, BaseParam):
        return type(value), {name: plain(field) for name, field in value.__getstate__().items()}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value)


def listing(make):
    """Return all that a program holds as plain values, or else the error."""
    try:
        program = make()
    except ValueError as error:
        return type(error), str(error)
    numbers = {}

    def tensors(each):
        return [(numbers.setdefault(x, len(numbers)), x.spec, plain(x.value)) for x in each]

    steps = [
        (s.layer, plain(s.param), tensors(s.inputs), tensors(s.outputs)) for s in program.steps
    ]
    ends = [(list(end), tensors(end.values())) for end in (program.inputs, program.outputs)]
    return steps, ends


def compare_programs(graph, shapes, dtype):
    """Return how many of the shapes the graph can take."""
    lowerer = Lowerer(graph, dtype, "exact", Budget(graph.constants.values()))
    rewriter, kept = Rewriter(graph.constants.values()), []

    def reused():
        kept.append(rewriter.rewritten(lowerer.program(inputs, ())))
        return kept[-1]

    def from_scratch():
        program = lowered(graph, inputs, dtype).program(graph.outputs)
        return passes.rewritten(program, passes.ParamCache())

    for shape in shapes:
        inputs = dict.fromkeys(graph.inputs, TensorSpec(shape, dtypes.FLOAT32))
        assert listing(reused) == listing(from_scratch), f"at {shape}"
    return kept


@pytest.mark.long
def test_random_graphs_get_the_programs_that_they_would_from_scratch(tmp_path):
    programs = templates = 0
    for seed in range(1500 if EVERY else 50):
        (free, graph), rng = loaded(seed, tmp_path), np.random.default_rng(seed)
        shapes = list(shapes_for(next(iter(graph.inputs.values())).shape, rng, 12))
        dtype = dtypes.FLOAT16 if seed % 3 == 0 else dtypes.FLOAT32
        try:
            kept = compare_programs(constants.folded(free), shapes, dtype)
        except Exception as error:
            error.add_note(f"The seed is {seed}, and the shapes are {shapes}.")
            raise
        programs += len(kept)
        templates += sum({id(p.templates): len(p.templates) for p in kept}.values())
    assert templates < 0.6 * programs  # The others came from templates, and so were tested.


def graph_of(signature, body, **given):
    return constants.folded(net.load(parsed(19, signature, body, **given)))


ANCHORS = """
    n = Shape<start = 2>(x)
    width = Squeeze(n)
    steps = Range(zero, width, one)
    row = Cast<to = 1>(steps)
    grid = Mul(row, column)
    shifted = Add(x, grid)
    turned = Transpose<perm = [0, 2, 1]>(shifted)
    across = Transpose(grid)
    y = Mul(turned, across)
"""
SLICED = """
    n = Shape<start = 2>(x)
    part = Slice(table, origin, n, last)
    a = Add(x, part)
    b = ReduceMean(x, axis)
    c = Mul(b, table)
    y = Concat<axis = 2>(a, c)
"""
RESIZED = """
    p = MaxPool<kernel_shape = [2], strides = [2]>(x)
    s = Shape(x)
    up = Resize<mode = "linear">(p, , , s)
    y = Add(up, x)
"""


PADDED = """
    n = Shape<start = 2>(x)
    after = Sub(full, n)
    pads = Concat<axis = 0>(last, after)
    y = Pad(x, pads, , axis)
"""


COUNTED = """
    ids = Cast<to = 7>(x)
    n = Shape<start = 2>(x)
    sums = Add(ids, n)
    y = Cast<to = 1>(sums)
"""
MOST_TEMPLATES = {ANCHORS: 4, SLICED: 6, RESIZED: 8, PADDED: 8, COUNTED: 4}


@pytest.mark.parametrize("body", MOST_TEMPLATES, ids=range(len(MOST_TEMPLATES)))
def test_constants_and_settings_that_follow_the_size(body, rng):
    """The table's slice is at first the whole table, which another layer reads too."""
    graph = graph_of(
        "(float[N, 2, W] x) => (float[] y)", body, zero=0, one=1, origin=[0], last=[1], axis=[2],
        full=[10], column=np.float32([[1], [-3]]), table=rng.standard_normal((2, 12), np.float32),
    )  # fmt: skip
    shapes = [(n, 2, width) for n in (1, 3, 5) for width in (12, 2, 7, 3, 12, 10, 9, 11)]
    for dtype in dtypes.FLOAT32, dtypes.FLOAT16:
        kept = compare_programs(graph, shapes, dtype)
        assert len(kept) == len(shapes)
        assert (
            sum({id(p.templates): len(p.templates) for p in kept}.values()) <= MOST_TEMPLATES[body]
        )


@pytest.mark.long
def test_random_graphs_give_the_bits_that_they_would_from_scratch(any_device, tmp_path):
    counts = {"reference": (12, 300), "cpu": (3, 100), "opencl": (2, 40), "cuda": (6, 40)}
    for seed in range(counts[any_device][EVERY]):
        (free, graph), rng = loaded(seed, tmp_path), np.random.default_rng(seed)
        model = net.compile(free, any_device)
        shapes = list(shapes_for(next(iter(graph.inputs.values())).shape, rng, 5))
        for shape in shapes + shapes[:2]:
            inputs = {name: rng.standard_normal(shape, np.float32) for name in free.inputs}
            found = []
            for each in model, None:
                if each is None:
                    shortlist.cheapest.cache_clear()
                try:
                    results = (each or net.compile(free, any_device))(inputs)
                    results = results.values() if isinstance(results, dict) else [results]
                    found.append(list(map(plain, results)))
                except ValueError as error:
                    found.append(str(error))
            assert found[0] == found[1], f"seed {seed}, at {shape}"


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_the_shortlist_holds_the_cheapest_cpu_kernel(isa, rng):
    traits = target.Traits(isa, 2)
    for _ in range(60):
        ins, outs = map(int, rng.choice([1, 3, 8, 24, 64, 200], 2))
        taps, groups = rng.choice([1, 1, 3, 3, 5, 7]), ins if rng.random() < 0.3 else 1
        weight = np.zeros((ins if groups > 1 else outs, ins // groups, taps, taps), np.float32)
        param = conv2d.Param(
            weight, stride=rng.choice([1, 1, 2]), padding="same", groups=groups, layout="NHWC"
        )
        for height, width in rng.integers(1, 80, (3, 2)):
            p = problem_of(param, (rng.choice([1, 1, 6]), height, width, ins), "float32")
            best = kernel.choose(choice.kernels(), p, "cpu", traits).cost(p, traits)
            assert shortlist.cheapest(p, "cpu", traits, False).cost(p, traits) <= 1.1 * best


def python_calls(call):
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(tally)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def test_a_new_size_takes_a_small_part_of_the_first_plan():
    """It counts Python's calls, which do not vary as time does."""
    graph = net.zoo.squeezenet_v1_1()
    net.compile(graph, "reference").memory()
    model = net.compile(graph, "reference")
    first = python_calls(lambda: model.memory((2, 3, 100, 120)))
    assert python_calls(lambda: model.memory((3, 3, 150, 131))) < first / 2.5


@pytest.mark.parametrize(("count", "most"), [(100, 0), (200, 150)])
def test_a_cycle_of_shapes_has_no_cliff(small, count, most, monkeypatch):
    model, shapes = net.compile(small, "reference"), [(1, 3, 4, n + 1) for n in range(count)]
    plans, plan = [], schedule.Schedule.__init__
    monkeypatch.setattr(schedule.Schedule, "__init__", lambda *a: plans.append(1) or plan(*a))
    for _ in range(3):
        plans.clear()
        for shape in shapes:
            model.memory(shape)
    assert len(plans) <= most


def test_memory_stays_level_over_many_shapes(small, monkeypatch):
    monkeypatch.setattr(schedule_cache, "MAX_SCHEDULES", 8)
    model, held = net.compile(small, "reference"), []
    tracemalloc.start()
    try:
        for start in 1, 41, 81:
            for width in range(start, start + 40):
                model.memory((1, 3, 4, width))
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[2] < 2 * held[0]
