"""This package launches the FFT convolution kernels on OpenCL."""

from opkernels.conv_fft.opencl import launcher

KERNELS = launcher.KERNELS
