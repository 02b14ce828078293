"""This module adds to and stores the direct kernels' accumulators, which are always float32."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import Vector, store_rows
from opkernels._kernels.conv.cpu.abi import Layer
from opkernels._kernels.conv.cpu.product import add_stored


def sliding_sum(outputs: int, taps: int, stride: int) -> Any:
    """Return a helper that adds a run of taps to neighbouring outputs, which share its inputs."""

    @formula
    def add_run(acc: list[Term], inputs: list[Term], weights: list[Term]) -> list[Term]:
        for j, x in enumerate(inputs):
            for i in range(outputs):
                if 0 <= j - i * stride < taps:
                    acc[i] += x * weights[j - i * stride]
        return acc

    return add_run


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
