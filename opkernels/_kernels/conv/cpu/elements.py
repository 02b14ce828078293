"""This module converts vectors of the source's dtype to the type that a kernel computes in."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import Vector
from opkernels._core.dtypes import FLOAT32, INT8, DType
from opkernels._kernels.conv.cpu.abi import Layer


def widener(isa: str, dtype: DType, wanted: DType = FLOAT32) -> Any:
    """Return a helper that converts a source vector to `wanted`.

    It subtracts the zero point from bytes that it widens, and 128 from those that it makes signed.
    """
    widen, kind = widening(isa, dtype), wanted.storage
    by_halves = isa == "neon"  # There, LLVM would widen by tables, which take four registers.

    def unchanged(raw: Vector, layer: Layer) -> Vector:
        return raw

    def floats(raw: Vector, layer: Layer) -> Vector:
        return widen(raw)

    def signed(raw: Vector, layer: Layer) -> Vector:
        return convert(raw - 128, kind)

    def centred(raw: Vector, layer: Layer) -> Vector:
        if by_halves:
            return convert(convert(raw, np.int16) - layer.src_zero, kind)
        return convert(raw, kind) - layer.src_zero

    if wanted == dtype:
        return inline(unchanged)
    return inline(floats if dtype.is_float else signed if wanted == INT8 else centred)
