"""This package holds the CPU's implicit GEMM and GEMV kernels."""

from opkernels.conv_gemm.cpu import amx, float64, gemm, gemv, planar

KERNELS = (*gemm.KERNELS, *planar.KERNELS, *gemv.KERNELS, *amx.KERNELS, *float64.KERNELS)
