"""A new shape is planned exactly as it would be from scratch, whatever came before, and cheaply."""

import os

import numpy as np
import onnx
import pytest

from opkernels import net
from opkernels._core import dtypes
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels.net import passes
from opkernels.net.limits import Budget
from opkernels.net.lowering import constants, lowered
from opkernels.net.lowering.reuse import Lowerer
from opkernels.net.templates import Rewriter
from tests.net.test_random_graphs import RandomGraph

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
        sizes = batch, channels, height, height if rng.random() < 0.3 else width
        keep = rng.random() < 0.7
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
    for seed in range(1500 if EVERY else 60):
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
