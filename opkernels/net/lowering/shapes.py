"""These rules lower the ONNX operators that rearrange an array."""

import itertools
import math

import numpy as np

from opkernels import concat, depth_to_space, elementwise, pad, transpose
from opkernels import slice as slicing
from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of, ceil_div
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor

MAX_GATHER_INDICES = 256  # Each index costs a launch.


@rule("Identity", "Dropout")
def _identity(context: LoweringContext) -> Tensor:
    if context.value(2):
        raise ModelError("it is in training mode")
    return context.x


@rule("Reshape")
def _reshape(context: LoweringContext) -> Tensor:
    copies = not context.attribute("allowzero")
    sizes = [
        context.x.shape[i] if n == 0 and copies else n for i, n in enumerate(context.numbers(1, []))
    ]
    return context.reshape(context.x, sizes)


@rule("Flatten")
def _flatten(context: LoweringContext) -> Tensor:
    shape, axis = context.x.shape, context.attribute("axis", 1)
    return context.reshape(context.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@rule("Squeeze", "Unsqueeze")
def _squeeze(context: LoweringContext) -> Tensor:
    dummy, axes = np.broadcast_to(False, context.x.shape), context.numbers(1)
    change = np.squeeze if context.node.op == "Squeeze" else np.expand_dims
    return context.reshape(context.x, change(dummy, axes and tuple(axes)).shape)


@rule("Transpose")
def _transpose(context: LoweringContext) -> Tensor:
    axes = context.attribute("perm", list(range(len(context.x.shape)))[::-1])
    return context.apply(transpose.Param(axes), context.x)


@rule("Concat", data=None)
def _concat(context: LoweringContext) -> Tensor:
    if len({tensor.dtype for tensor in context.tensors}) > 1:
        raise ModelError("its inputs differ in their dtypes")
    return context.apply(concat.Param(context.attribute("axis")), *context.tensors)


@rule("Slice")
def _slice(context: LoweringContext) -> Tensor:
    starts, shape = context.numbers(1), context.x.shape
    axes, steps = context.numbers(3, range(len(starts))), context.numbers(4, [1] * len(starts))
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, context.numbers(2), steps, strict=True):
        index[axis_of(axis, len(shape))] = slice(max(start, -shape[axis]), end, step)
    return context.apply(slicing.Param(index), context.x)


@rule("Split")
def _split(context: LoweringContext) -> list[Tensor]:
    axis, parts = (
        axis_of(context.attribute("axis", 0), len(context.x.shape)),
        len(context.node.outputs),
    )
    size, given = context.x.shape[axis], context.numbers(1)
    if given and sum(given) != size:
        raise ValueError(f"its parts {given} do not add up to {size}")
    ends = itertools.accumulate(given or [ceil_div(size, parts)] * parts, initial=0)
    return [_part(context, axis, *bounds) for bounds in itertools.pairwise(ends)]


@rule("Gather")
def _gather(context: LoweringContext) -> Tensor:
    shape, indices = context.x.shape, context.value(1)
    axis = axis_of(context.attribute("axis", 0), len(shape))
    if not 0 < indices.size <= MAX_GATHER_INDICES:
        raise ModelError(f"it may have from 1 to {MAX_GATHER_INDICES} indices, not {indices.size}")
    parts = [_part(context, axis, i, i + 1) for i in np.arange(shape[axis])[indices.ravel()]]
    joined = context.apply(concat.Param(axis), *parts) if len(parts) > 1 else parts[0]
    return context.reshape(joined, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


@rule("Expand")
def _expand(context: LoweringContext) -> Tensor:
    ones = context.x.constant_like(np.ones(context.numbers(1, []), np.float32))
    return context.apply(elementwise.Param("multiply"), context.x, ones)


@rule("Pad")
def _pad(context: LoweringContext) -> Tensor:
    rank = len(context.x.shape)
    widths = np.zeros((rank, 2), int)
    widths[context.numbers(3, slice(None))] = context.value(1).reshape(2, -1).T
    if not widths.any():
        return context.x
    (value,), mode = context.numbers(2, [0]), context.attribute("mode", "constant")
    return context.apply(pad.Param(widths.tolist(), mode=mode, value=value), context.x)


@rule("DepthToSpace")
def _depth_to_space(context: LoweringContext) -> Tensor:
    param = depth_to_space.Param(
        context.attribute("blocksize"), order=context.attribute("mode", "DCR")
    )
    return context.apply(param, context.x)


@rule("SpaceToDepth")
def _space_to_depth(context: LoweringContext) -> Tensor:
    """Lower SpaceToDepth by way of NHWC, where it is a single transposition."""
    (n, c, h, w), block = context.x.shape, context.attribute("blocksize")
    y = context.apply(transpose.Param((0, 2, 3, 1)), context.x)
    y = context.reshape(y, (n, h // block, block, w // block, block, c))
    order = (0, 1, 3, 2, 4, 5) if context.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    y = context.reshape(
        context.apply(transpose.Param(order), y), (n, h // block, w // block, c * block**2)
    )
    return context.apply(transpose.Param((0, 3, 1, 2)), y)


def _part(context: LoweringContext, axis: int, start: int, end: int) -> Tensor:
    return context.apply(slicing.Param([slice(None)] * axis + [slice(start, end)]), context.x)
