"""This package converts colours on OpenCL."""

from opkernels.cvt_color.opencl import launcher

KERNELS = launcher.KERNELS
