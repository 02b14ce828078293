"""This package holds the CPU's Winograd convolution."""

from opkernels.conv_winograd.cpu import launcher

KERNELS = launcher.KERNELS
