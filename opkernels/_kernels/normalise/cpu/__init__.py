"""This package runs softmax and LRN on the CPU."""

from opkernels._kernels.normalise.cpu import launcher

KERNELS = launcher.KERNELS
