"""This package launches the kernels of kernels_cuda/filter and kernels_cl/filter."""

from opkernels._core.sources import SUFFIXES
from opkernels._kernels.filter.gpu.fft import Fft
from opkernels._kernels.filter.gpu.passes import Passes

KERNELS = (*map(Passes, SUFFIXES), *map(Fft, SUFFIXES))
