"""These rules lower the ONNX operators that rearrange an array."""

import itertools
import math
from typing import Any

import numpy as np

from opkernels import concat, depth_to_space, elementwise, pad, tile, transpose
from opkernels import slice as slicing
from opkernels._core.errors import ModelError
from opkernels._core.integers import axis_of, ceil_div
from opkernels._core.maps import TO_NCHW, TO_NHWC
from opkernels._core.tensor import Shape
from opkernels.net.limits import MAX_WINDOW, check_limit
from opkernels.net.lowering.context import LoweringContext, rule
from opkernels.net.program import Tensor


@rule("Identity", "Dropout")
def _identity(context: LoweringContext) -> Tensor:
    if context.value(2):
        raise ModelError("it is in training mode")
    return context.x


@rule("Reshape")
def _reshape(context: LoweringContext) -> Tensor:
    copies = not context.attribute("allowzero")
    if min(context.numbers(1, [0])) < -1:
        raise ValueError(f"it asks for shape {context.numbers(1)}")
    sizes = [
        context.x.shape[i] if n == 0 and copies else n for i, n in enumerate(context.numbers(1, []))
    ]
    return context.reshape(context.x, sizes)


@rule("Flatten")
def _flatten(context: LoweringContext) -> Tensor:
    shape, axis = context.x.shape, context.attribute("axis", 1)
    if abs(axis) > len(shape):
        raise ValueError(f"it has no axis {axis}")
    return context.reshape(context.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@rule("Squeeze", "Unsqueeze")
def _squeeze(context: LoweringContext) -> Tensor:
    dummy, axes = np.broadcast_to(False, context.x.shape), context.numbers(1)
    change = np.squeeze if context.node.op == "Squeeze" else np.expand_dims
    if axes is None and context.node.op == "Unsqueeze":
        return context.x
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
    index = slice_index(context.x.shape, *(context.numbers(i) for i in (1, 2, 3, 4)))
    return context.apply(slicing.Param(index), context.x)


def slice_index(shape: Shape, *settings: Any) -> tuple[slice, ...]:
    """Return the index for Slice's starts, ends, axes and steps, any of which may be None."""
    lists: list[list[int]] = [[] if x is None else np.ravel(x).tolist() for x in settings]
    starts, ends, axes, steps, *_ = *lists, list[int](), list[int]()
    places = [axis_of(axis, len(shape)) for axis in axes or range(len(starts))]
    if len(set(places)) < len(places):
        raise ValueError(f"its axes {axes} repeat")
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(
        places, starts, ends, steps or [1] * len(starts), strict=True
    ):
        index[axis] = slice(max(start, -shape[axis]), end, step)
    return tuple(index)


@rule("Split")
def _split(context: LoweringContext) -> list[Tensor]:
    axis, parts = (
        axis_of(context.attribute("axis", 0), len(context.x.shape)),
        len(context.node.outputs),
    )
    size, given = context.x.shape[axis], context.numbers(1)
    if given and (sum(given) != size or min(given) < 0):
        raise ValueError(f"its parts {given} do not add up to {size}")
    if (count := len(given) if given else context.attribute("num_outputs", parts)) != parts:
        raise ValueError(f"it has {count} parts for {parts} outputs")
    ends = itertools.accumulate(given or [ceil_div(size, parts)] * parts, initial=0)
    return [_part(context, axis, *bounds) for bounds in itertools.pairwise(ends)]


@rule("Expand")
def _expand(context: LoweringContext) -> Tensor:
    x, shape = context.x, np.broadcast_shapes(context.x.shape, tuple(context.numbers(1, [])))
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    added = [1 if old == new else new for old, new in zip(own, shape, strict=True)]
    if not x.dtype.is_float:
        return _tiled(context, context.reshape(x, own), added)
    # As a product, it can join the chain that reads it.
    ones = x.constant_like(np.broadcast_to(np.float32(1), added))
    return context.apply(elementwise.Param("multiply"), x, ones)


@rule("Tile")
def _tile(context: LoweringContext) -> Tensor:
    if len(repeats := context.numbers(1, [])) != len(context.x.shape):
        raise ValueError(f"it needs a count for each axis, not {repeats}")
    return _tiled(context, context.x, repeats)


def _tiled(context: LoweringContext, x: Tensor, repeats: list[int]) -> Tensor:
    """Repeat three axes at a time, since each takes two of the few axes that a copy may have."""
    axes = [axis for axis, n in enumerate(repeats) if n != 1]
    axes.sort(key=repeats.__getitem__)  # An empty result is then empty from the first step.
    for first in range(0, len(axes), 3):
        some = [n if axis in axes[first : first + 3] else 1 for axis, n in enumerate(repeats)]
        x = context.apply(tile.Param(some), x)
    return x


@rule("Pad")
def _pad(context: LoweringContext) -> Tensor:
    shape, pads = context.x.shape, context.numbers(1, [])
    axes = [axis_of(axis, len(shape)) for axis in context.numbers(3, range(len(shape)))]
    if pads and len(pads) != 2 * len(set(axes)):
        raise ValueError(f"it has {len(pads)} pads for the axes {axes}")
    if not any(pads):
        return context.x
    context.budget.check_sides("it asks for a border of", (max(n, 0) for n in pads))
    context.budget.check_axes(shape)
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = [sides.get(axis, (0, 0)) for axis in range(len(shape))]
    mode = context.choice("mode", "constant", "edge", "reflect", "wrap", "symmetric")
    if mode not in ("constant", "edge"):  # Each repeat of the input costs a launch.
        repeats = (
            (max(a, 0) + max(b, 0)) // max(n + min(a, 0) + min(b, 0) - 1, 1) + 1
            for n, (a, b) in zip(shape, widths, strict=True)
        )
        check_limit("its border's repeats of the input number", math.prod(repeats), MAX_WINDOW)
    (value,) = context.numbers(2, [0])
    return context.apply(pad.Param(widths, mode=mode, value=value + 0), context.x)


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
    y = context.apply(transpose.Param(TO_NHWC), context.x)
    y = context.reshape(y, (n, h // block, block, w // block, block, c))
    order = (
        (0, 1, 3, 2, 4, 5) if context.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    y = context.reshape(
        context.apply(transpose.Param(order), y), (n, h // block, w // block, c * block**2)
    )
    return context.apply(transpose.Param(TO_NCHW), y)


def _part(context: LoweringContext, axis: int, start: int, end: int) -> Tensor:
    return context.apply(slicing.Param([slice(None)] * axis + [slice(start, end)]), context.x)
