"""This package holds the CPU's implicit GEMM and GEMV kernels."""

from opkernels.conv_gemm.cpu import amx, gemm, gemv, planar

KERNELS = (*gemm.KERNELS, *planar.KERNELS, *gemv.KERNELS, *amx.KERNELS)
