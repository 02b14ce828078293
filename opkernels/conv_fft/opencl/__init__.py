"""FFT convolution on OpenCL."""

from opkernels.conv_fft.opencl import launcher

KERNELS = launcher.KERNELS
