"""This kernel family reduces arrays over any of their axes, and takes cumulative sums."""

from opkernels._kernels.reduce import accelerators, cpu, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
