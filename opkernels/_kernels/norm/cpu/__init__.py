"""This package runs the norms on the CPU."""

from opkernels._kernels.norm.cpu import launcher

KERNELS = launcher.KERNELS
