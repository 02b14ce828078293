"""This package converts colours on the CPU."""

from opkernels.cvt_color.cpu import launcher

KERNELS = launcher.KERNELS
