"""One row times a matrix, as a dense layer is at batch 1: what the devices' kernels share.

The time goes on reading the weights. So they are kept in the source's dtype, and those of an input
that is zero, as half are after a ReLU, are not read at all.
"""

from typing import Any

import numpy as np

from opkernels._core.dtypes import FLOATS, DType
from opkernels._core.kernel import Kernel
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem


class Row(Kernel):
    dtypes: tuple[DType, ...] = FLOATS

    @property
    def needs(self) -> dict[str, Any]:
        return {"row": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return None if problem.is_row else "it takes one pixel, with no groups or padding"

    def _weight_bytes(self, p: Problem) -> int:
        return p.group_in * p.group_out * p.dtype.itemsize

    def _panels(self, p: Problem, param: Param, width: int) -> np.ndarray:
        return packing.panels(packing.tap_major(p, param), width, dtype=p.dtype.numpy.type)
