"""The one kernel family under pooling, unpooling, interpolation and transposed convolution."""

from opkernels._kernels.window import accelerators, cpu, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
