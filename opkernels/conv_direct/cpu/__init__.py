"""This package holds the CPU's direct convolution kernels."""

from opkernels.conv_direct.cpu import depthwise, planes

KERNELS = (*depthwise.KERNELS, *planes.KERNELS)
