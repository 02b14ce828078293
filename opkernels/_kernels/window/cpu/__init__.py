"""This package runs windowed reductions on the CPU."""

from opkernels._kernels.window.cpu import launcher

KERNELS = launcher.KERNELS
