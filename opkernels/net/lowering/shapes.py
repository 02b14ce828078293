"""The rules for ONNX's operators that rearrange an array."""

import itertools
import math

import numpy as np

from opkernels import concat, depth_to_space, elementwise, pad, transpose
from opkernels import slice as slicing
from opkernels.net.lowering.site import Site, rule
from opkernels.net.program import Tensor
from opkernels.runtime.errors import ModelError
from opkernels.runtime.integers import axis_of, ceil_div

MOST_GATHERED = 256  # each is a launch


@rule("Identity", "Dropout")
def _identity(site: Site) -> Tensor:
    if site.value(2):
        raise ModelError("it is in training mode")
    return site.x


@rule("Reshape")
def _reshape(site: Site) -> Tensor:
    copies = not site.attribute("allowzero")
    sizes = [site.x.shape[i] if n == 0 and copies else n for i, n in enumerate(site.numbers(1, []))]
    return site.reshape(site.x, sizes)


@rule("Flatten")
def _flatten(site: Site) -> Tensor:
    shape, axis = site.x.shape, site.attribute("axis", 1)
    return site.reshape(site.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@rule("Squeeze", "Unsqueeze")
def _squeeze(site: Site) -> Tensor:
    outline, axes = np.broadcast_to(False, site.x.shape), site.numbers(1)
    change = np.squeeze if site.node.op == "Squeeze" else np.expand_dims
    return site.reshape(site.x, change(outline, axes and tuple(axes)).shape)


@rule("Transpose")
def _transpose(site: Site) -> Tensor:
    axes = site.attribute("perm", list(range(len(site.x.shape)))[::-1])
    return site.apply(transpose.Param(axes), site.x)


@rule("Concat", data=None)
def _concat(site: Site) -> Tensor:
    if len({tensor.dtype for tensor in site.tensors}) > 1:
        raise ModelError("its inputs differ in their dtypes")
    return site.apply(concat.Param(site.attribute("axis")), *site.tensors)


@rule("Slice")
def _slice(site: Site) -> Tensor:
    starts, shape = site.numbers(1), site.x.shape
    axes, steps = site.numbers(3, range(len(starts))), site.numbers(4, [1] * len(starts))
    index = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, site.numbers(2), steps, strict=True):
        index[axis_of(axis, len(shape))] = slice(max(start, -shape[axis]), end, step)
    return site.apply(slicing.Param(index), site.x)


@rule("Split")
def _split(site: Site) -> list[Tensor]:
    axis, parts = axis_of(site.attribute("axis", 0), len(site.x.shape)), len(site.node.outputs)
    size, given = site.x.shape[axis], site.numbers(1)
    if given and sum(given) != size:
        raise ValueError(f"its parts {given} do not add up to {size}")
    ends = itertools.accumulate(given or [ceil_div(size, parts)] * parts, initial=0)
    return [_part(site, axis, *bounds) for bounds in itertools.pairwise(ends)]


@rule("Gather")
def _gather(site: Site) -> Tensor:
    shape, indices = site.x.shape, site.value(1)
    axis = axis_of(site.attribute("axis", 0), len(shape))
    if not 0 < indices.size <= MOST_GATHERED:
        raise ModelError(f"it may have from 1 to {MOST_GATHERED} indices, not {indices.size}")
    parts = [_part(site, axis, i, i + 1) for i in np.arange(shape[axis])[indices.ravel()]]
    joined = site.apply(concat.Param(axis), *parts) if len(parts) > 1 else parts[0]
    return site.reshape(joined, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


@rule("Expand")
def _expand(site: Site) -> Tensor:
    ones = site.x.holding(np.ones(site.numbers(1, []), np.float32))
    return site.apply(elementwise.Param("multiply"), site.x, ones)


@rule("Pad")
def _pad(site: Site) -> Tensor:
    rank = len(site.x.shape)
    widths = np.zeros((rank, 2), int)
    widths[site.numbers(3, slice(None))] = site.value(1).reshape(2, -1).T
    if not widths.any():
        return site.x
    (value,), mode = site.numbers(2, [0]), site.attribute("mode", "constant")
    return site.apply(pad.Param(widths.tolist(), mode=mode, value=value), site.x)


@rule("DepthToSpace")
def _depth_to_space(site: Site) -> Tensor:
    param = depth_to_space.Param(site.attribute("blocksize"), order=site.attribute("mode", "DCR"))
    return site.apply(param, site.x)


@rule("SpaceToDepth")
def _space_to_depth(site: Site) -> Tensor:
    """By way of NHWC, in which it is one transposition."""
    (n, c, h, w), block = site.x.shape, site.attribute("blocksize")
    y = site.apply(transpose.Param((0, 2, 3, 1)), site.x)
    y = site.reshape(y, (n, h // block, block, w // block, block, c))
    order = (0, 1, 3, 2, 4, 5) if site.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    y = site.reshape(
        site.apply(transpose.Param(order), y), (n, h // block, w // block, c * block**2)
    )
    return site.apply(transpose.Param((0, 3, 1, 2)), y)


def _part(site: Site, axis: int, start: int, end: int) -> Tensor:
    return site.apply(slicing.Param([slice(None)] * axis + [slice(start, end)]), site.x)
