"""This package converts colours on CUDA."""

from opkernels.cvt_color.cuda import launcher

KERNELS = launcher.KERNELS
