"""This package computes weight gradients on the CPU."""

from opkernels.conv_grad_weight.cpu import amx, launcher

__all__ = ["KERNELS"]

KERNELS = (*launcher.KERNELS, *amx.KERNELS)
