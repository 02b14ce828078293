"""Direct convolution, for layers that would leave most of a GEMM's tile empty: depthwise, small
groups, and few input or output channels. It takes any other layer too.

The names are those of `opkernels.conv2d`, which chooses among the algorithms.
"""

from opkernels.conv.operator import entry_points
from opkernels.conv.param import Param
from opkernels.conv.quant import Quant
from opkernels.conv_direct import cpu_depthwise, cpu_planes, cuda

__all__ = ["Param", "Quant", "op", "plan"]

_KERNELS = (*cpu_depthwise.KERNELS, *cpu_planes.KERNELS, *cuda.KERNELS)
op, plan = entry_points(__name__, _KERNELS)
