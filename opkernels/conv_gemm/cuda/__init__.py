"""Implicit GEMM on CUDA."""

from opkernels.conv_gemm.cuda import gemv, hopper, mma, patch, simt

KERNELS = (*simt.KERNELS, *hopper.KERNELS, *mma.KERNELS, *patch.KERNELS, *gemv.KERNELS)
