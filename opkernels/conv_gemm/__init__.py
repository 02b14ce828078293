"""Convolution by implicit GEMM: any kernel size, stride, dilation and number of groups.

The names are those of `opkernels.conv2d`, which chooses among the algorithms.
"""

from opkernels.conv.operator import entry_points
from opkernels.conv.param import Param
from opkernels.conv.quant import Quant
from opkernels.conv_gemm import cpu, cuda, cuda_hopper, cuda_mma, cuda_patch, opencl_cpu, opencl_gpu

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = tuple(
    kernel
    for module in (cpu, opencl_cpu, opencl_gpu, cuda, cuda_hopper, cuda_mma, cuda_patch)
    for kernel in module.KERNELS
)
op, plan = entry_points(__name__, _KERNELS)
