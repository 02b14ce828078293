"""This module describes a tensor without its data: its shape and dtype, and what a byte means."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opkernels._core import dtypes
from opkernels._core.dtypes import DType

Array: TypeAlias = Any  # It comes from NumPy, CuPy or PyOpenCL, or from a user's own library.
Shape: TypeAlias = tuple[int, ...]


class Quantisation(NamedTuple):
    """An integer `q` stands for the number `scale * (q - zero_point)`."""

    scale: float
    zero_point: int


class TensorSpec(NamedTuple):
    """A tensor spec describes an input or an output of a kernel."""

    shape: Shape
    dtype: DType
    pitched: int = 0  # This many leading axes may have any stride, and the rest are contiguous.

    @classmethod
    def of(cls, array: Array) -> "TensorSpec":
        return cls(array.shape, dtypes.of(array.dtype))

    @classmethod
    def bytes(cls, size: int) -> "TensorSpec":
        return cls((size,), dtypes.UINT8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def strides(self, pixel_stride: int | None = None) -> Shape:
        """Return the strides in bytes. See `dense_strides` for `pixel_stride`."""
        return dense_strides(self.shape, pixel_stride, self.dtype.itemsize)


def dense_strides(shape: Shape, pixel_stride: int | None = None, unit: int = 1) -> Shape:
    """Return the strides of a row-major array, whose elements are `unit` apart.

    With a `pixel_stride`, runs of the last axis start that many elements apart.
    """
    strides = []
    for size in reversed(shape):
        strides.append(unit)
        unit, pixel_stride = unit * (pixel_stride or size), None
    return tuple(strides[::-1])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Return what `np.broadcast_shapes` would, which is slow."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            sizes = [1] * (len(shape) - len(result)) + list(result)
            for axis, size in enumerate(shape, len(sizes) - len(shape)):
                if sizes[axis] == 1:
                    sizes[axis] = size
                elif size != 1 and size != sizes[axis]:
                    given = " and ".join(map(str, shapes))
                    raise ValueError(f"the arrays of src must broadcast together; {given} do not")
            result = tuple(sizes)
    return result
