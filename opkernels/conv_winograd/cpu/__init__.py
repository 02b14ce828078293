"""Winograd convolution on the CPU."""

from opkernels.conv_winograd.cpu import launcher

KERNELS = launcher.KERNELS
