"""Implicit GEMM on the CPU."""

from opkernels.conv_gemm.cpu import gemm, gemv, planar

KERNELS = (*gemm.KERNELS, *planar.KERNELS, *gemv.KERNELS)
