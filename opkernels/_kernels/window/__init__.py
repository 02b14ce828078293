"""This kernel family runs pooling, unpooling, interpolation and transposed convolution's sums."""

from opkernels._kernels.window import accelerators, cpu, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
