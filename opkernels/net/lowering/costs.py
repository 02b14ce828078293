"""This module bounds what folding a node will cost, before the node is evaluated.

The bounds hold for malformed nodes too, on which NumPy would broadcast where ONNX does not.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.tensor import Shape
from opkernels._kernels.window import problem as window
from opkernels.net.graph import Node
from opkernels.net.program import Step

# These operators do no work beyond writing their results, which are no larger than their inputs.
_MOVING = ("Constant", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Concat")
_SIMPLE = (
    "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Reciprocal", "Min", "Max", "Sum", "Cast",
    "CastLike", "Equal", "Less", "Greater", "Not", "And", "Or", "Where", "Relu", "Clip",
    "Transpose", "DequantizeLinear", "QuantizeLinear",
)  # fmt: skip
# ONNX's evaluator loops over the values of these operators in Python.
_LOOPING = ("Scatter", "GatherND", "GatherElements", "Erf", "Negative", "SoftmaxCross", "Unique")
_COMPLEX_WORK, _LOOP_WORK = 16, 2048  # per value, in additions


class Cost(NamedTuple):
    values: int  # in the results, or in the largest temporary
    work: int = 0


Attributes = Mapping[str, Any]
_COSTS: dict[str, Callable[..., Cost]] = {}


def cost_of(node: Node, inputs: Sequence[Any]) -> Cost:
    """Return the cost of evaluating `node` on these arrays. An omitted input is None."""
    arrays = [x for x in inputs if x is not None]
    if abs(axis := node.attributes.get("axis", 0)) > 1 + max((x.ndim for x in arrays), default=0):
        raise ValueError(f"it has no axis {axis}")
    if node.op in _COSTS:
        return _COSTS[node.op](node.attributes, *inputs)
    read = sum(x.size for x in arrays)
    if node.op in _MOVING:
        return Cost(read)
    if node.op.startswith(_LOOPING):
        return Cost(read, read * _LOOP_WORK)
    if block := abs(node.attributes.get("block_size", 0)):  # The scales are repeated to full size.
        values = max(arrays[0].size, *(x.size * block for x in arrays[1:]))
        return Cost(values, values * len(arrays))
    shapes = [x.shape for x in arrays]
    if node.op.endswith(("Normalization", "izeLinear")):  # Vectors lie along the channels.
        after = len(shapes[0]) - 1 - node.attributes.get("axis", 1) % max(len(shapes[0]), 1)
        shapes[1:] = [shape + (1,) * after * (len(shape) == 1) for shape in shapes[1:]]
    values = math.prod(_broadcast(*shapes[: 1 if node.op.startswith("Reduce") else None]))
    return Cost(values, values * len(arrays) * (1 if node.op in _SIMPLE else _COMPLEX_WORK))


def _of(*ops: str) -> Callable[[Callable[..., Cost]], Callable[..., Cost]]:
    def register(cost: Callable[..., Cost]) -> Callable[..., Cost]:
        _COSTS.update(dict.fromkeys(ops, cost))
        return cost

    return register


def _broadcast(*shapes: Sequence[int]) -> Shape:
    return tuple(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def _sizes(array: Any) -> list[int]:
    if np.size(array) > 128:
        raise ValueError(f"it has {np.size(array):,} sizes")
    return [abs(int(size)) for size in np.ravel(array).tolist()]


@_of("Split")
def _split(given: Attributes, x: Any, sizes: Any = None) -> Cost:
    return Cost(x.size, max(given.get("num_outputs", 0), np.size(sizes)) * _LOOP_WORK)


@_of("TopK")
def _top(_: Attributes, x: Any, k: Any) -> Cost:
    if not 0 <= k.item() <= max(x.shape):
        raise ValueError(f"it asks for {k.item()} values")
    return Cost(4 * x.size, x.size * _COMPLEX_WORK**2)


@_of("ConstantOfShape", "BlackmanWindow", "HannWindow")
def _generate(_: Attributes, shape: Any) -> Cost:
    return Cost(values := math.prod(_sizes(shape)), 0 if shape.ndim else values * _COMPLEX_WORK)


@_of("Expand")
def _expand(_: Attributes, x: Any, shape: Any) -> Cost:
    return Cost(math.prod(_broadcast(x.shape, _sizes(shape))))


@_of("Tile")
def _tile(_: Attributes, x: Any, repeats: Any) -> Cost:
    return Cost(x.size * math.prod(filter(None, _sizes(repeats))))


@_of("Range")
def _range(_: Attributes, start: Any, limit: Any, delta: Any) -> Cost:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return Cost(count, count * _COMPLEX_WORK)


@_of("OneHot")
def _one_hot(_: Attributes, indices: Any, depth: Any, values: Any) -> Cost:
    count = max(indices.size, 1) * math.prod(_sizes(depth))
    return Cost(count, count * _COMPLEX_WORK)


@_of("NonZero")
def _non_zero(_: Attributes, x: Any) -> Cost:
    return Cost(4 * x.size * x.ndim, x.size * _COMPLEX_WORK)


@_of("Det")
def _determinant(_: Attributes, x: Any) -> Cost:
    return Cost(x.size, x.size * x.shape[-1])


@_of("Gather")
def _gather(given: Attributes, x: Any, indices: Any) -> Cost:
    return Cost(x.size // max(x.shape[given.get("axis", 0)], 1) * indices.size, indices.size)


@_of("GatherND", "ScatterND")
def _index(given: Attributes, x: Any, indices: Any, updates: Any = None) -> Cost:
    count = math.prod(indices.shape[:-1])
    moved = count * math.prod(x.shape[given.get("batch_dims", 0) + indices.shape[-1] :])
    return Cost(max(moved, x.size), moved + count * _LOOP_WORK)


@_of("Pad")
def _pad(_: Attributes, x: Any, pads: Any, value: Any = None, axes: Any = None) -> Cost:
    shape, widths = list(x.shape), np.reshape(_sizes(pads), (2, -1)).T.tolist()
    for axis, sides in zip(range(x.ndim) if axes is None else axes, widths, strict=True):
        shape[axis] += sum(sides)
    # NumPy mirrors or wraps one period at a time.
    periods = sum(new // max(old, 1) for new, old in zip(shape, x.shape, strict=True))
    return Cost(math.prod(shape), periods * _LOOP_WORK)


@_of("CenterCropPad")
def _crop_or_pad(given: Attributes, x: Any, sizes: Any) -> Cost:
    shape = list(x.shape)
    for axis, size in zip(given.get("axes", range(x.ndim)), _sizes(sizes), strict=True):
        shape[axis] = max(shape[axis], size)
    return Cost(math.prod(shape))


@_of("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm")
def _product(given: Attributes, *inputs: Any) -> Cost:
    a, b = inputs[0], inputs[3 if len(inputs) == 8 else 1]
    a, b = np.atleast_2d(a.T if given.get("transA") else a), b.T if given.get("transB") else b
    shape = (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1] if b.ndim > 1 else 1)
    others = (x.shape for x in inputs[2:] if x is not None and len(inputs) < 8)
    values = math.prod(_broadcast(shape, *others))
    return Cost(values, values * a.shape[-1] // (8 if a.dtype == np.float32 else 1))


@_of("Einsum")
def _einsum(given: Attributes, *inputs: Any) -> Cost:
    sizes: dict[Any, int] = {}
    terms, arrow, result = given["equation"].replace(" ", "").partition("->")
    for term, x in zip(terms.split(","), inputs, strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before + after) - x.ndim, 0), *after]
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = max(sizes.get(label, 1), size)
    kept = result if arrow else [c for c in re.findall(r"\w", terms) if terms.count(c) == 1]
    values = math.prod(n for label, n in sizes.items() if isinstance(label, int) or label in kept)
    return Cost(values, math.prod(sizes.values()) * len(inputs) + 4 ** min(len(inputs), 32))


def cost_of_step(step: Step) -> Cost:
    """Return the cost of a windowed operator on the reference device, which works in float64."""
    problem, values = step.problem(), sum(math.prod(t.shape) for t in (*step.inputs, *step.outputs))
    if isinstance(problem, window.Problem):
        taps = problem.y.taps * problem.x.taps
    else:
        weight = getattr(step.param, "weight", None)
        taps = step.param.size if weight is None else weight.size // min(weight.shape[:2])
    return Cost(8 * values, values * taps + taps * _LOOP_WORK)
