"""This module stores the direct kernels' accumulators, which are float32 for every dtype."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import Vector, store_rows
from opkernels._kernels.conv.cpu.abi import Layer
from opkernels._kernels.conv.cpu.product import add_stored


@inline
def store_or_add(
    layer: Layer, acc: Any, row: Any, acc_buf: Floats, pitch: int, first: bool
) -> None:
    """Add a chunk's accumulators to the buffer, or store them if `first`. For uint8 it is int32."""
    if layer.quantised:
        ints, stored = _as_integers(acc), pointer_to(np.int32, acc_buf)
        store_rows(stored, pitch, ints if first else add_stored(ints, row, stored, pitch))
    else:
        store_rows(acc_buf, pitch, acc if first else add_stored(acc, row, acc_buf, pitch))


@rowwise
def _as_integers(total: Vector) -> Vector:
    return convert(total, np.int32)
