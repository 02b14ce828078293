"""Internal: the one kernel family under `resize` and `preprocess`."""

from opkernels._kernels.resample import cpu, cuda, opencl, reference

KERNELS = (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS, *reference.KERNELS)
