"""This package implements direct convolution on CUDA."""

from opkernels.conv_direct.cuda import banded, depthwise, diagonal, launcher

KERNELS = (*launcher.KERNELS, *depthwise.KERNELS, *banded.KERNELS, *diagonal.KERNELS)
