"""This kernel family runs pooling, unpooling, interpolation and transposed convolution's sums."""

from opkernels._core.dtypes import ALL_FLOATS, UINT8
from opkernels._kernels.window import accelerators, cpu, reference
from opkernels._runtime.operator import Input

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
SOURCE = [Input(dtypes=(*ALL_FLOATS, UINT8))]  # Only a Param with `arithmetic` takes uint8.
