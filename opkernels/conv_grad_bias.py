"""Compute a convolution's gradient with respect to its bias, from that of its result.

>>> import numpy as np
>>> op(np.ones((8, 2, 5, 5), np.float32), Param())
array([200., 200.], dtype=float32)
>>> plan((8, 5, 5, 2), "float16", Param(layout="NHWC")).out_shape
(2,)
"""

from typing import Any

from opkernels import conv_grad_weight
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis
from opkernels._core.maps import split_shape
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register
from opkernels.conv_grad_weight.param import Problem, layout_of

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param has a `layout` and a `dtype`, as that of `conv_grad_weight` does.

    >>> Param(layout="NWC", dtype="float32").layout
    'NWC'
    """

    layout: str | None
    dtype: DType | None

    def __init__(self, *, layout: str | None = None, dtype: Any = None) -> None:
        checked = conv_grad_weight.Param(1, layout=layout, dtype=dtype)
        self._freeze(layout=checked.layout, dtype=checked.dtype)

    def _problem(self, src: TensorSpec) -> Problem:
        layout = layout_of(src, self.layout, "src")
        batch, channels, sizes = split_shape(src.shape, layout)
        z, y, x = map(Axis, (1, 1, *sizes)[-3:])
        layer = Forward(batch, y, x, channels, 1, 1, src.dtype, layout, None, "exact", z=z)
        return Problem(layer, self.dtype or src.dtype, of_bias=True)


_OPERATOR = register(Operator(__name__, Param, conv_grad_weight._KERNELS))
op, plan = _OPERATOR.entry_points()
