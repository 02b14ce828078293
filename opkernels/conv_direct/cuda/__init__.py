"""This package implements direct convolution on CUDA."""

from opkernels.conv_direct.cuda import launcher

KERNELS = launcher.KERNELS
