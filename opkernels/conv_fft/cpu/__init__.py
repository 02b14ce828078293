"""FFT convolution on the CPU."""

from opkernels.conv_fft.cpu import launcher

KERNELS = launcher.KERNELS
