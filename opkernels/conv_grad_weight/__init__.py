"""Compute a convolution's gradient with respect to its weights.

`src` is a pair: the convolution's input, and the gradient of its result.

>>> import numpy as np
>>> op((np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])), Param(taps=2))
array([[[21., 32.]]], dtype=float32)
>>> plan([(8, 3, 9, 9), (8, 4, 7, 7)], "float32", Param(taps=3)).out_shape
(4, 3, 3, 3)
"""

from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register
from opkernels.conv_grad_weight import cpu, depthwise, direct, hopper, mma, reference
from opkernels.conv_grad_weight.param import Param

__all__ = ["Param", "op", "plan"]

_KERNELS = (
    *cpu.KERNELS,
    *depthwise.KERNELS,
    *direct.KERNELS,
    *mma.KERNELS,
    *hopper.KERNELS,
    *reference.KERNELS,
)
_OPERATOR = register(Operator(__name__, Param, _KERNELS, inputs=[Input("x"), Input("gradient")]))
op, plan = _OPERATOR.entry_points()
