"""The one kernel family under elementwise work and every rearrangement of an array."""

from opkernels._kernels.strided import accelerators, cpu, cuda_transpose, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *cuda_transpose.KERNELS, *reference.KERNELS)
