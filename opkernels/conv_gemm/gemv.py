"""This module has what every device's GEMV kernel shares. A dense layer at batch 1 is a GEMV.

Reading the weights dominates the time, so they are stored in the source's dtype. The kernels also
skip the weights of each input that is zero, as about half the inputs are after a ReLU.
"""

from typing import Any

from opkernels._core.dtypes import FLOATS, DType
from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.problem import Problem


class Gemv(Kernel):
    """This is the base class of the GEMV kernels, which multiply one row by a matrix."""

    dtypes: tuple[DType, ...] = FLOATS

    @property
    def needs(self) -> dict[str, Any]:
        return {"row": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return None if problem.is_gemv else "it takes one pixel, with no groups or padding"

    def _weight_bytes(self, p: Problem) -> int:
        return p.group_in * p.group_out * p.dtype.itemsize
