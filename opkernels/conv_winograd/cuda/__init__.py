"""This package implements Winograd convolution on CUDA."""

from opkernels.conv_winograd.cuda import launcher

KERNELS = launcher.KERNELS
