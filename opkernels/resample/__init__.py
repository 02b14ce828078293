"""Internal: the one kernel family under `resize` and `preprocess`."""

from opkernels.resample import cpu, cpu_nearest, cuda, opencl, reference

KERNELS = tuple(k for module in (cpu, cpu_nearest, opencl, cuda, reference) for k in module.KERNELS)
