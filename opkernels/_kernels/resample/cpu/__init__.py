"""This package resamples images on the CPU."""

from opkernels._kernels.resample.cpu import halving, launcher, narrow, nearest

KERNELS = (*launcher.KERNELS, *nearest.KERNELS, *narrow.KERNELS, *halving.KERNELS)
