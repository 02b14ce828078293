"""This package is the kernel family that implements both `resize` and `preprocess`."""

from opkernels._kernels.resample import cpu, cuda, opencl, reference

KERNELS = (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS, *reference.KERNELS)
