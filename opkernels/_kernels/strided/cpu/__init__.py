"""This package runs strided copies and elementwise chains on the CPU."""

from opkernels._kernels.strided.cpu import launcher

KERNELS = launcher.KERNELS
