"""Where the direct kernels keep their sums. They multiply in float32, whatever the dtype."""

from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import Vector, store_rows
from opkernels._kernels.conv.cpu.abi import Layer
from opkernels._kernels.conv.cpu.product import add_kept


@inline
def keep(layer: Layer, totals: Any, row: Any, sums: Floats, pitch: int, first: bool) -> None:
    """Add a chunk's totals to the sums, or start them. For bytes the sums are int32."""
    if layer.quantised:
        whole, kept = _as_integers(totals), pointer_to(np.int32, sums)
        store_rows(kept, pitch, whole if first else add_kept(whole, row, kept, pitch))
    else:
        store_rows(sums, pitch, totals if first else add_kept(totals, row, sums, pitch))


@rowwise
def _as_integers(total: Vector) -> Vector:
    return convert(total, np.int32)
