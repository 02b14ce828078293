"""Colour conversion on OpenCL."""

from opkernels.cvt_color.opencl import launcher

KERNELS = launcher.KERNELS
