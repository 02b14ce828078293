"""Transposed convolution, which upsamples.

>>> import numpy as np
>>> op(np.float32([1, 10]).reshape(1, 1, 1, 2), Param(np.ones((1, 1, 1, 3)), stride=2)).ravel()
array([ 1.,  1., 11., 10., 10.], dtype=float32)
>>> plan((1, 4, 5, 5), "float32", Param(np.ones((4, 8, 2, 2)), stride=2)).out_shape
(1, 8, 10, 10)
"""

from opkernels._runtime.operator import Operator, entry_points
from opkernels.conv_transpose import reference, staged
from opkernels.conv_transpose.param import Param

__all__ = ["Param", "op", "plan"]

_KERNELS = (*staged.KERNELS, *reference.KERNELS)
_OPERATOR = Operator(__name__, Param, _KERNELS)
op, plan = entry_points(_OPERATOR)
