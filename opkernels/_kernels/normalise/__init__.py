"""The one kernel family under softmax and LRN, which work along the lines of one axis."""

from opkernels._kernels.normalise import accelerators, cpu, reference

KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
