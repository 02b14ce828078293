"""The one kernel family under pooling, unpooling, interpolation and transposed convolution."""

from opkernels.window import cpu, device_code, reference

KERNELS = (*cpu.KERNELS, *device_code.KERNELS, *reference.KERNELS)
