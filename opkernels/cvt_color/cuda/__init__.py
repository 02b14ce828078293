"""Colour conversion on CUDA."""

from opkernels.cvt_color.cuda import launcher

KERNELS = launcher.KERNELS
