"""This kernel family runs batched matrix products whose operands are both given at run time.

Its kernels pack their operands tile by tile as they go, and multiply with convolution's tile code.
"""

from opkernels._kernels.gemm import cpu, cuda, opencl, reference

KERNELS = (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS, *reference.KERNELS)
