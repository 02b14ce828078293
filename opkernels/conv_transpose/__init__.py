"""Run a 1-D, 2-D or 3-D transposed convolution, which upsamples feature maps.

>>> import numpy as np
>>> op(np.float32([1, 10]).reshape(1, 1, 1, 2), Param(np.ones((1, 1, 1, 3)), stride=2)).ravel()
array([ 1.,  1., 11., 10., 10.], dtype=float32)
>>> plan((1, 4, 5, 5), "float32", Param(np.ones((4, 8, 2, 2)), stride=2)).out_shape
(1, 8, 10, 10)
"""

from opkernels._core import layouts
from opkernels._runtime.operator import Fusion, Operator
from opkernels._runtime.registry import register
from opkernels.conv_transpose import depthwise, hopper, phases, reference
from opkernels.conv_transpose.param import Param

__all__ = ["Param", "op", "plan"]

_OPERATOR = register(
    Operator(
        __name__, Param, (*depthwise.KERNELS, *hopper.KERNELS, *phases.KERNELS, *reference.KERNELS),
        layout=layouts.channels_last, fuses=Fusion.ACTIVATION,
    )
)  # fmt: skip
op, plan = _OPERATOR.entry_points()
