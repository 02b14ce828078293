"""Compute the softmax along an axis.

>>> import numpy as np
>>> op(np.float32([[0, 0], [1000, -np.inf]]), Param())
array([[0.5, 0.5],
       [1. , 0. ]], dtype=float32)
>>> plan((2, 10), "float32", Param(axis=1, log=True)).out_shape
(2, 10)
"""

import math

from opkernels._core import layouts
from opkernels._core.integers import whole
from opkernels._core.param import BaseParam, flag
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import normalise
from opkernels._kernels.normalise.problem import Problem
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param sets the axis. `log` selects log-softmax, which does not underflow.

    >>> Param(axis=1, log=True)
    Param(axis=1, log=True)
    """

    axis: int
    log: bool

    def __init__(self, axis: int = -1, *, log: bool = False) -> None:
        self._freeze(axis=whole("axis", axis, -math.inf), log=flag("log", log))

    def _problem(self, src: TensorSpec) -> Problem:
        return Problem.along(
            "log_softmax" if self.log else "softmax", src.shape, src.dtype, self.axis
        )


_OPERATOR = register(Operator(__name__, Param, normalise.KERNELS, layout=layouts.along_axis))
op, plan = _OPERATOR.entry_points()
