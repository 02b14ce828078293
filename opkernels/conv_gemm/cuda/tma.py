"""This module describes a convolution's source to TMA, the copy engine of Hopper."""

import functools
from collections.abc import Callable

from opkernels._backends.cuda import driver
from opkernels._backends.cuda.traits import Traits
from opkernels._core.geometry import Axis
from opkernels._core.tensor import Shape
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cuda import repack

MAPS_KEPT = 64


def unavailable(traits: Traits) -> str | None:
    return None if traits.capability == 90 else f"it needs Hopper, not {traits.architecture}"


def reach(p: Problem) -> int:
    """Return how far the corner of a window may lie from the image's."""
    return 16 if p.is_volume else 128


def refusal(p: Problem, surplus: int = 0) -> str | None:
    if max(axis.stride for axis in p.axes) > 8:
        return "TMA takes strides up to 8"
    most, (lower, upper) = reach(p), _corners(p, surplus)
    corners = *lower, *upper, 1 - p.z.reach  # A slab of a volume may lack the padding along `z`.
    if not all(-most <= c < most for c in corners) or max(a.reach for a in p.axes) > 2 * most:
        return f"TMA takes windows and padding that reach about {most} pixels at most"
    return None


def is_matrix(p: Problem) -> bool:
    """Return whether each output reads just its own pixel, so that a copy needs no windows."""
    return all(axis == Axis(axis.size) for axis in p.axes)


def mapper(
    p: Problem, multiple: int, row_bytes: int, pixels: int, as_matrix: bool, surplus: int = 0,
    to_tf32: bool = False,
) -> Callable[[int], bytes]:  # fmt: skip
    """Return a function that gives the tensor map for the address of the channels-last source.

    Its groups are a `multiple` of bytes apart. A line has `surplus` windows after its last.
    """
    channels = p.groups * repack.group_bytes(p, multiple) // p.dtype.itemsize
    sizes = (p.pixels,) if as_matrix else (*(a.size for a in _axes(p)), p.batch)
    pitch, strides = repack.pixel_bytes(p, multiple), [a.stride for a in _axes(p)]

    @functools.lru_cache(MAPS_KEPT)
    def tensor_map(address: int) -> bytes:
        tensor = driver.Tensor(address, p.dtype, (channels, *sizes), pitch, to_tf32)
        if as_matrix:
            return driver.matrix_map(tensor, row_bytes, pixels)
        return driver.im2col_map(tensor, *_corners(p, surplus), strides, row_bytes, pixels)

    return tensor_map


def _axes(p: Problem) -> tuple[Axis, ...]:
    return (p.x, p.y, p.z) if p.is_volume else (p.x, p.y)


def _corners(p: Problem, surplus: int) -> tuple[Shape, Shape]:
    """Return the offsets of the first and the last windows' corners from the image's corners."""
    across, *others = (axis.after - axis.reach + 1 for axis in _axes(p))
    return tuple(-axis.before for axis in _axes(p)), (across + surplus, *others)
