"""Direct convolution on the CPU."""

from opkernels.conv_direct.cpu import depthwise, planes

KERNELS = (*depthwise.KERNELS, *planes.KERNELS)
