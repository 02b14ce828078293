"""The one kernel family under softmax and LRN, which work along the lines of one axis."""

from opkernels.normalise import cpu, device_code, reference

KERNELS = (*cpu.KERNELS, *device_code.KERNELS, *reference.KERNELS)
