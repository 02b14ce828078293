"""Direct convolution on OpenCL."""

from opkernels.conv_direct.opencl import depthwise, direct

KERNELS = (*depthwise.KERNELS, *direct.KERNELS)
