"""Convolve by Winograd's minimal filtering algorithm.

It takes 3×3 and 5×5 kernels, and 1×3, 1×5 and 1×7 kernels and their transposes, with no stride.
It takes dilation only on the CPU, in channels-last. It raises `UnsupportedError` for anything else.

This package has the same interface as `opkernels.conv2d`, which chooses among the algorithms.

>>> import numpy as np
>>> op(np.ones((1, 3, 16, 16), np.float32), Param(np.ones((8, 3, 3, 3))), "reference").shape
(1, 8, 14, 14)
"""

from opkernels._kernels.conv.operator import algorithm, entry_points
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.quant import Quant
from opkernels._runtime.registry import register
from opkernels.conv_winograd import cpu, cuda, opencl

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS)
_OPERATOR = register(algorithm(__name__, _KERNELS), owns_param=False)
op, plan = entry_points(_OPERATOR)
