"""This package holds the CPU's FFT convolution."""

from opkernels.conv_fft.cpu import launcher

KERNELS = launcher.KERNELS
