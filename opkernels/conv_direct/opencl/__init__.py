"""This package launches the direct and depthwise convolution kernels on OpenCL."""

from opkernels.conv_direct.opencl import depthwise, direct

KERNELS = (*depthwise.KERNELS, *direct.KERNELS)
