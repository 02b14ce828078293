"""This package launches the implicit GEMM and GEMV kernels on OpenCL."""

from opkernels.conv_gemm.opencl import cpu_schedule, float64, gemv, gpu_schedule

KERNELS = (*cpu_schedule.KERNELS, *gpu_schedule.KERNELS, *gemv.KERNELS, *float64.KERNELS)
