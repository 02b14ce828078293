"""This package implements direct convolution on CUDA."""

from opkernels.conv_direct.cuda import depthwise, launcher

KERNELS = (*launcher.KERNELS, *depthwise.KERNELS)
