"""Compute the softmax along an axis.

>>> import numpy as np
>>> op(np.float32([[0, 0], [1000, -np.inf]]), Param())
array([[0.5, 0.5],
       [1. , 0. ]], dtype=float32)
>>> plan((2, 10), "float32", Param(axis=1, log=True)).out_shape
(2, 10)
"""

import math
from typing import Any

from opkernels._core import dtypes, layouts
from opkernels._core.integers import whole
from opkernels._core.param import BaseParam, flag
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import normalise
from opkernels._kernels.normalise.problem import Problem
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param sets the axis. `log` selects log-softmax, which does not underflow.

    dtype: the result's dtype, by default that of `src`.

    >>> Param(axis=1, log=True)
    Param(axis=1, log=True, dtype=None)
    """

    axis: int
    log: bool
    dtype: str | None = None

    def __init__(self, axis: int = -1, *, log: bool = False, dtype: Any = None) -> None:
        self._freeze(
            axis=whole("axis", axis, -math.inf), log=flag("log", log), dtype=checked_cast(dtype)
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axis % rank > 0

    def _problem(self, src: TensorSpec) -> Problem:
        mode, result = "log_softmax" if self.log else "softmax", dtypes.of(self.dtype or src.dtype)
        return Problem.along(mode, src.shape, src.dtype, self.axis, result_dtype=result)


_OPERATOR = register(Operator(__name__, Param, normalise.KERNELS, layout=layouts.along_axis))
op, plan = _OPERATOR.entry_points()
