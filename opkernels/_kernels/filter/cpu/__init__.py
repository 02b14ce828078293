"""This package holds the CPU's filter kernels."""

from opkernels._kernels.filter.cpu import fft, launcher

KERNELS = (launcher.Lines(), fft.Fft())
