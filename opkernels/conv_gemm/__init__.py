"""Convolution by implicit GEMM: any kernel size, stride, dilation and number of groups.

The names are those of `opkernels.conv2d`, which chooses among the algorithms.

>>> import numpy as np
>>> op(np.ones((1, 3, 16, 16), np.float32), Param(np.ones((8, 3, 3, 3))), "reference").shape
(1, 8, 14, 14)
"""

from opkernels.conv.operator import entry_points, operator_of
from opkernels.conv.param import Param
from opkernels.conv.quant import Quant
from opkernels.conv_gemm import (
    cpu,
    cpu_planar,
    cpu_row,
    cuda,
    cuda_hopper,
    cuda_mma,
    cuda_patch,
    cuda_row,
    opencl_cpu,
    opencl_gpu,
    opencl_row,
)

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = tuple(
    kernel
    for module in (
        *(cpu, cpu_planar, cpu_row),
        *(opencl_cpu, opencl_gpu, opencl_row),
        *(cuda, cuda_hopper, cuda_mma, cuda_patch, cuda_row),
    )
    for kernel in module.KERNELS
)
op, plan = entry_points(operator_of(__name__, _KERNELS))
