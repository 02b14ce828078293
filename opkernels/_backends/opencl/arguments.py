"""These are the kernel arguments other than arrays and constants. They do not need PyOpenCL."""

import dataclasses
import struct
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.structs import Index
from opkernels._core.tensor import Array

_FLOAT = np.dtype(np.float32)


class Local(NamedTuple):
    """This argument asks for a `__local` buffer."""

    size: int  # bytes


@dataclasses.dataclass(slots=True)
class Region:
    """A region is a float32 view into a workspace.

    It has only the attributes that a launch reads, and is far quicker to make than an array.
    """

    base_data: Any
    offset: int
    events: list[Any]
    context: Any
    queue: Any
    dtype: np.dtype = _FLOAT

    @classmethod
    def within(cls, workspace: Array, offset: int) -> "Region":
        w = workspace
        return cls(w.base_data, w.offset + offset, w.events, w.context, w.queue)


def scalar(value: int) -> bytes:
    """Return the bytes of a `uint` parameter."""
    return struct.pack("I", value)


class CopyAxis(NamedTuple):
    """This is an axis for kernels_cl/common/strided_copy.cl. Strides are signed counts of words."""

    size: Index
    src_stride: Index
    dst_stride: Index
