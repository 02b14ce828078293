"""This package implements FFT convolution on CUDA."""

from opkernels.conv_fft.cuda import launcher

KERNELS = launcher.KERNELS
