"""What a launcher passes to a kernel, beside arrays and constants. This needs no PyOpenCL."""

import struct
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.structs import Index
from opkernels._core.tensor import Array

_FLOAT = np.dtype(np.float32)


class Local(NamedTuple):
    """Local memory."""

    size: int  # bytes


class Region(NamedTuple):
    """Floats in a workspace. It has what a launch needs of an array, and is far quicker to make."""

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
    """An axis of common/strided_copy.cl. The strides count words, and may be negative."""

    size: Index
    src_stride: Index
    dst_stride: Index
