"""This kernel helper finds what lies outside an array."""

from opkernels._backends.cpu.jit import inline
from opkernels._core.geometry import BORDERS

_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR, _SYMMETRIC = range(len(BORDERS))


@inline
def bordered(at: int, size: int, border: int) -> int:
    """Return what `geometry.bordered` does."""
    if 0 <= at < size:
        return at
    if border == _ZEROS:
        return -1
    if border == _REPLICATE or size == 1:
        return min(max(at, 0), size - 1)
    period = size if border == _CIRCULAR else 2 * size - 2 * (border == _REFLECT)
    phase = at % period
    return phase if phase < size else period - phase - (border == _SYMMETRIC)
