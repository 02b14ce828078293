"""These rules lower ONNX's reductions."""

import math
from collections.abc import Sequence

from opkernels import pool
from opkernels._core.integers import axis_of
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor

_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2")


@rule("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceMin", *_SUMS)
def _reduce(context: LoweringContext) -> Tensor:
    x, op, rank = context.x, context.node.op, len(context.x.shape)
    first = 2 if op.startswith("Global") else 0
    every = () if context.attribute("noop_with_empty_axes") else range(first, rank)
    given = context.numbers(1, every)
    # PyTorch gives a scalar the axes 0 and -1.
    axes = [] if not rank and set(given) <= {0, -1} else sorted({axis_of(a, rank) for a in given})
    if op == "ReduceMin":
        negated = reduced(context, "max", context.compute([x], ("multiply", -1)), axes)
        y = context.compute([negated], ("multiply", -1))
    elif op in _SUMS:
        if op != "ReduceSum":
            x = context.compute([x], "abs") if op == "ReduceL1" else _squared(context, x)
        total = "multiply", math.prod(x.shape[axis] for axis in axes)
        mean = reduced(context, "mean", x, axes)
        y = context.compute([mean], total, *["sqrt"] * (op == "ReduceL2"))
    else:
        y = reduced(context, "max" if "Max" in op else "mean", x, axes)
    kept = [i for i in range(rank) if i not in axes or context.attribute("keepdims", 1)]
    return context.reshape(y, [y.shape[i] for i in kept])


def reduced(context: LoweringContext, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Pool over `axes`, which are sorted, and keep them with a size of 1."""
    shape, kind = list(x.shape), kind.replace("mean", "average")
    context.budget.check_axes(sizes := [shape[axis] for axis in axes])
    context.budget.spend_taps(sum(sizes) // 8)  # These tables are the simplest.
    if len(shape) == 4 and list(axes) in ([2, 3], [1, 2]):
        return context.apply(pool.Param(kind, layout="NCHW" if 3 in axes else "NHWC"), x)
    for axis in axes:
        box = math.prod(shape[:axis]), shape[axis], 1, math.prod(shape[axis + 1 :])
        x = context.apply(pool.Param(kind, layout="NHWC"), context.reshape(x, box))
        shape[axis] = 1
    return context.reshape(x, shape)


def _squared(context: LoweringContext, x: Tensor) -> Tensor:
    return context.compute([x, x], "multiply")
