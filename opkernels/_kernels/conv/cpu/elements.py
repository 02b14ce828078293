"""This module converts vectors of the source's dtype to the type that a kernel computes in."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import Vector
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Layer


def widener(isa: str, dtype: DType, kind: type = np.float32) -> Any:
    """Return a helper that converts a source vector to `kind`, and subtracts any zero point."""
    widen = widening(isa, dtype)

    def floats(raw: Vector, layer: Layer) -> Vector:
        return widen(raw)

    def quantised(raw: Vector, layer: Layer) -> Vector:
        return convert(raw, kind) - layer.src_zero

    return inline(floats if dtype.is_float else quantised)
