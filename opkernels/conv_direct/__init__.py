"""Direct convolution, for layers that would leave most of a GEMM's tile empty: depthwise, small
groups, and few input or output channels. It takes any other layer too.

The names are those of `opkernels.conv2d`, which chooses among the algorithms.

>>> import numpy as np
>>> op(np.ones((1, 3, 16, 16), np.float32), Param(np.ones((8, 3, 3, 3))), "reference").shape
(1, 8, 14, 14)
"""

from opkernels.conv.operator import entry_points, operator_of
from opkernels.conv.param import Param
from opkernels.conv.quant import Quant
from opkernels.conv_direct import cpu_depthwise, cpu_planes, cuda, opencl, opencl_depthwise

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = tuple(
    kernel
    for module in (cpu_depthwise, cpu_planes, opencl_depthwise, opencl, cuda)
    for kernel in module.KERNELS
)
op, plan = entry_points(operator_of(__name__, _KERNELS))
