"""This package runs batched matrix products on the CPU."""

from opkernels._kernels.gemm.cpu import launcher

KERNELS = launcher.KERNELS
