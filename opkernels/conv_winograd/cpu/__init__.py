"""This package holds the CPU's Winograd kernels."""

from opkernels.conv_winograd.cpu import amx, integers, launcher

KERNELS = (*launcher.KERNELS, *amx.KERNELS, *integers.KERNELS)
