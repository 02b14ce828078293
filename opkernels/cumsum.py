"""Compute the cumulative sums along an axis.

>>> import numpy as np
>>> op(np.float32([1, 2, 3]), Param()), op(np.int64([1, 2, 3]), Param(exclusive=True, reverse=True))
(array([1., 3., 6.], dtype=float32), array([5, 3, 0]))
>>> plan((2, 10), "int32", Param(axis=0)).out_shape
(2, 10)
"""

import math
from typing import Any

from opkernels._core import layouts
from opkernels._core.dtypes import ALL_FLOATS, INDICES
from opkernels._core.integers import axis_of, whole
from opkernels._core.param import BaseParam, flag
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.reduce import KERNELS
from opkernels._kernels.reduce.problem import Problem, Scan
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param describes ONNX's CumSum, of floats, int32 or int64.

    exclusive: each sum leaves out its own element.
    reverse: the sums start from the end of the axis.
    dtype: for floats, the result's dtype, by default that of `src`.

    >>> Param(1, reverse=True)
    Param(axis=1, exclusive=False, reverse=True, dtype=None)
    """

    axis: int
    exclusive: bool
    reverse: bool
    dtype: str | None

    def __init__(
        self, axis: int = -1, *, exclusive: bool = False, reverse: bool = False, dtype: Any = None
    ) -> None:
        self._freeze(
            axis=whole("axis", axis, -math.inf),
            exclusive=flag("exclusive", exclusive),
            reverse=flag("reverse", reverse),
            dtype=checked_cast(dtype),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axis % rank > 0

    def _problem(self, src: TensorSpec) -> Problem:
        axis = axis_of(self.axis, len(src.shape))
        return Problem.of("sum", src, [axis], self.dtype, Scan(self.exclusive, self.reverse))


_INPUTS = [Input(dtypes=(*ALL_FLOATS, *INDICES))]
_OPERATOR = register(Operator(__name__, Param, KERNELS, inputs=_INPUTS, layout=layouts.along_axis))
op, plan = _OPERATOR.entry_points()
