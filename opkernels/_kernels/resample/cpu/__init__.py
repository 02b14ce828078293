"""This package resamples images on the CPU."""

from opkernels._kernels.resample.cpu import launcher, nearest

KERNELS = (*launcher.KERNELS, *nearest.KERNELS)
