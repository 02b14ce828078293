"""This package holds the CPU's Winograd kernels."""

from opkernels.conv_winograd.cpu import amx, launcher

KERNELS = (*launcher.KERNELS, *amx.KERNELS)
