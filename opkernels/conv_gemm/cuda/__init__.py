"""This package implements convolution as an implicit GEMM on CUDA."""

from opkernels.conv_gemm.cuda import gemv, hopper, mma, patch, simt

KERNELS = (*simt.KERNELS, *hopper.KERNELS, *mma.KERNELS, *patch.KERNELS, *gemv.KERNELS)
