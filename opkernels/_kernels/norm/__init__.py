"""These kernel families run layer normalisation, with its relatives, and group normalisation."""

from opkernels._kernels.norm import accelerators, cpu, reference

_KERNELS = (*cpu.KERNELS, *accelerators.KERNELS, *reference.KERNELS)
LAYER_KERNELS = tuple(kernel for kernel in _KERNELS if kernel.family == "layer_norm")
GROUP_KERNELS = tuple(kernel for kernel in _KERNELS if kernel.family == "group_norm")
