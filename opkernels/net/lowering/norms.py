"""These rules lower ONNX's layer, Lp, instance and group normalisations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels import group_norm, layer_norm, transpose
from opkernels._core.integers import axis_of
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.lowering.reductions import reduced
from opkernels.net.program import Tensor


def with_axes_last(
    apply: Callable[..., Tensor], param: Any, x: Tensor, axes: Sequence[int]
) -> Tensor:
    """Apply a norm to `x` with `axes` moved to its end.

    If `x` is stored that way, the layout pass cancels both transpositions.
    """
    order = [*(i for i in range(len(x.shape)) if i not in axes), *axes]
    if order == sorted(order):
        return apply(param, x)
    y = apply(param, apply(transpose.Param(order), x))
    return apply(transpose.Param(np.argsort(order).tolist()), y)


@rule("LayerNormalization")
def _layer_norm(context: LoweringContext) -> list[Tensor]:
    x, rank = context.x, len(context.x.shape)
    axis, epsilon = axis_of(context.attribute("axis", -1), rank), context.attribute("epsilon", 1e-5)
    row, vectors = x.shape[axis:], (context.value(1), context.value(2, np.zeros(())))
    if (shape := np.broadcast_shapes(x.shape, *(v.shape for v in vectors))) != x.shape:
        raise ValueError(f"its scale and bias must broadcast to {x.shape}, and not to {shape}")
    same_in_each_row = all(size == 1 for v in vectors for size in v.shape[: -len(row)])
    fused = [v.reshape(v.shape[-len(row) :]) for v in vectors] if same_in_each_row else []
    y = context.apply(layer_norm.Param(*fused, axis=-len(row), epsilon=epsilon), x)
    if not fused:
        y = context.compute([y, *map(x.constant_like, vectors)], "multiply", "add")
    if not any(context.node.outputs[1:]):
        return [y]
    mean = reduced(context, "mean", x, range(axis, rank))
    centred = context.compute([x, mean], "subtract")
    squares = context.compute([centred, centred], "multiply")
    variance = reduced(context, "mean", squares, range(axis, rank))
    return [y, mean, context.compute([variance], ("add", epsilon), "sqrt", "reciprocal")]


@rule("LpNormalization")
def _lp_norm(context: LoweringContext) -> Tensor:
    param = layer_norm.Param(kind=f"l{context.choice('p', 2, 1)}", epsilon=0)
    axis = axis_of(context.attribute("axis", -1), len(context.x.shape))
    return with_axes_last(context.apply, param, context.x, [axis])


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(context: LoweringContext) -> Tensor:
    _, channels, *_ = context.x.shape
    context.budget.check_axes([channels])
    groups = context.attribute("num_groups", channels or 1)
    if groups < 1 or channels % groups:
        raise ValueError(f"its {groups} groups must divide the {channels} channels")

    def per_channel(values: np.ndarray) -> np.ndarray:
        """Before opset 21, GroupNormalization has one value for each group."""
        if values.shape not in ((groups,), (channels,)):
            raise ValueError(f"its scale and bias must have {channels} values, not {values.shape}")
        return values.repeat(channels // max(len(values), 1))

    scale, bias = per_channel(context.value(1)), per_channel(context.value(2))
    param = group_norm.Param(groups, scale, bias, epsilon=context.attribute("epsilon", 1e-5))
    return with_axes_last(context.apply, param, context.x, [1])
