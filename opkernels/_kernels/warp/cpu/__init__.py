"""This package warps images on the CPU."""

from opkernels._kernels.warp.cpu import launcher

KERNELS = launcher.KERNELS
