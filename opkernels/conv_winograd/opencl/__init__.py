"""This package launches the Winograd convolution kernels on OpenCL."""

from opkernels.conv_winograd.opencl import cpu_schedule, gpu_schedule

KERNELS = (*cpu_schedule.KERNELS, *gpu_schedule.KERNELS)
