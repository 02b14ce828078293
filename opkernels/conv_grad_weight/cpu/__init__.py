"""This package computes weight gradients on the CPU."""

from opkernels.conv_grad_weight.cpu.launcher import KERNELS

__all__ = ["KERNELS"]
