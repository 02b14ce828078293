"""The one kernel family under elementwise work and every rearrangement of an array."""

from opkernels.strided import cpu, cuda_transpose, device_code, reference

KERNELS = (*cpu.KERNELS, *device_code.KERNELS, *cuda_transpose.KERNELS, *reference.KERNELS)
