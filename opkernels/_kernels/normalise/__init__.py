"""This kernel family runs softmax and LRN, which both normalise along one axis."""

from opkernels._kernels.normalise import accelerators, cpu, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
