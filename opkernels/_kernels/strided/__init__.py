"""The one kernel family under elementwise work and every rearrangement of an array.

An operator on it describes its work as `Copy`s between `StridedView`s, and hands them to `problem`.
"""

from typing import Any

from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.param import one_of
from opkernels._kernels.strided import accelerators, cpu, cuda_transpose, reference
from opkernels._kernels.strided.copies import SOURCE_DTYPES, Copy, Problem, StridedView, problem
from opkernels._runtime.interop import dtype_of
from opkernels._runtime.operator import Input

__all__ = ["KERNELS", "ONE_SOURCE", "SOURCES", "Copy", "Problem", "StridedView", "problem"]

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *cuda_transpose.KERNELS, *reference.KERNELS)
ONE_SOURCE, SOURCES = [Input(dtypes=SOURCE_DTYPES)], [Input(dtypes=SOURCE_DTYPES, variadic=True)]


def checked_cast(dtype: Any) -> str | None:
    """Return the name of the dtype that a Param asks its result to have."""
    return one_of("dtype", None if dtype is None else dtype_of(dtype).name, (None, *ALL_FLOATS))
