"""This package runs reductions and scans on the CPU."""

from opkernels._kernels.reduce.cpu import launcher

KERNELS = launcher.KERNELS
