"""These rules lower ONNX's reductions, and the normalisations that are built on them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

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
        negated = _reduced(context, "max", context.compute([x], ("multiply", -1)), axes)
        y = context.compute([negated], ("multiply", -1))
    elif op in _SUMS:
        if op != "ReduceSum":
            x = context.compute([x], "abs") if op == "ReduceL1" else _squared(context, x)
        total = "multiply", math.prod(x.shape[axis] for axis in axes)
        mean = _reduced(context, "average", x, axes)
        y = context.compute([mean], total, *["sqrt"] * (op == "ReduceL2"))
    else:
        y = _reduced(context, "max" if "Max" in op else "average", x, axes)
    kept = [i for i in range(rank) if i not in axes or context.attribute("keepdims", 1)]
    return context.reshape(y, [y.shape[i] for i in kept])


@rule("LayerNormalization")
def _layer_norm(context: LoweringContext) -> list[Tensor]:
    x, rank = context.x, len(context.x.shape)
    axes = range(axis_of(context.attribute("axis", -1), rank), rank)
    centred, mean, gain = _moments(context, x, axes)
    y = context.compute([centred, gain], "multiply")
    return [_affine(context, y, context.value(1), context.value(2)), mean, gain]


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(context: LoweringContext) -> Tensor:
    x, (batch, channels, *sides) = context.x, context.x.shape
    groups = context.attribute("num_groups", channels)
    if groups < 1 or channels % groups:
        raise ValueError(f"its {groups} groups must divide the {channels} channels")
    if groups == channels:
        centred, _, gain = _moments(context, x, range(2, len(x.shape)))
    else:
        grouped = context.reshape(x, (batch, groups, channels // groups, math.prod(sides)))
        centred, _, gain = _moments(context, grouped, (2, 3))

    def per_channel(values: np.ndarray) -> np.ndarray:
        """Before opset 21, GroupNormalization has one value for each group."""
        if values.shape not in ((groups,), (channels,)):
            raise ValueError(f"its scale and bias must have {channels} values, not {values.shape}")
        return values.repeat(channels // len(values)).reshape(-1, *[1] * len(sides))

    y = context.reshape(context.compute([centred, gain], "multiply"), x.shape)
    return _affine(context, y, per_channel(context.value(1)), per_channel(context.value(2)))


def _moments(context: LoweringContext, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, ...]:
    """Return x - mean, the mean, and 1 / √(variance + ε). Two passes avoid cancellation."""
    mean = _reduced(context, "average", x, axes)
    centred = context.compute([x, mean], "subtract")
    variance = _reduced(context, "average", _squared(context, centred), axes)
    epsilon = context.attribute("epsilon", 1e-5)
    return centred, mean, context.compute([variance], ("add", epsilon), "sqrt", "reciprocal")


def _affine(context: LoweringContext, x: Tensor, scale: np.ndarray, bias: Any) -> Tensor:
    y = context.compute([x, x.constant_like(scale)], "multiply")
    y = y if bias is None else context.compute([y, x.constant_like(bias)], "add")
    if y.shape != x.shape:
        raise ValueError(f"its scale and bias must broadcast to {x.shape}, and not to {y.shape}")
    return y


def _reduced(context: LoweringContext, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Pool over `axes`, which are sorted, and keep them with a size of 1."""
    shape = list(x.shape)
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
