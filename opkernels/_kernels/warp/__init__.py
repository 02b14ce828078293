"""This package is the kernel family that implements `warp`, and the transforms of `preprocess`."""

from opkernels._kernels.warp import cpu, cuda, opencl, reference

KERNELS = (*cpu.KERNELS, *opencl.KERNELS, *cuda.KERNELS, *reference.KERNELS)
