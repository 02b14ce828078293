"""This kernel family runs elementwise ops and every rearrangement of an array.

An operator describes its work as `Copy`s between `StridedView`s, and passes them to `problem`.
"""

from typing import Any

from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.param import one_of
from opkernels._kernels.strided import accelerators, cpu, cuda_interleave, cuda_transpose, reference
from opkernels._kernels.strided.copies import SOURCE_DTYPES, Copy, Problem, StridedView, problem
from opkernels._runtime.interop import dtype_of
from opkernels._runtime.operator import Input

__all__ = ["KERNELS", "ONE_SOURCE", "SOURCES", "Copy", "Problem", "StridedView", "problem"]

KERNELS = (
    *cpu.KERNELS,
    *accelerators.KERNELS,
    *cuda_interleave.KERNELS,
    *cuda_transpose.KERNELS,
    *reference.KERNELS,
)
ONE_SOURCE, SOURCES = [Input(dtypes=SOURCE_DTYPES)], [Input(dtypes=SOURCE_DTYPES, variadic=True)]


def checked_cast(dtype: Any) -> str | None:
    """Validate a Param's `dtype` argument, and return its name, or None for no cast."""
    return one_of("dtype", None if dtype is None else dtype_of(dtype).name, (None, *ALL_FLOATS))
