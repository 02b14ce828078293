"""Reading the source, whatever its dtype."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.numbers import convert, halves
from opkernels._backends.cpu.simd import Vector
from opkernels._kernels.conv.cpu.abi import Layer


def widener(isa: str, dtype: str, kind: type = np.float32) -> Any:
    """A helper from a vector of the source to one of `kind`. Bytes lose their zero point."""
    from_half, _ = halves(isa)

    def floats(raw: Vector, layer: Layer) -> Vector:
        return raw

    def half_floats(raw: Vector, layer: Layer) -> Vector:
        return from_half(raw)

    def quantised(raw: Vector, layer: Layer) -> Vector:
        return convert(raw, kind) - layer.src_zero

    return inline({"float32": floats, "float16": half_floats, "uint8": quantised}[dtype])
