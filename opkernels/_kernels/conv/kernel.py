"""This module defines the base class of the convolution kernels of every device."""

from typing import Any

from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.problem import Problem


class ConvKernel(Kernel):
    family = "conv"
    # See the fields of `Problem` and of `Prologue`.
    takes_prologue = takes_pooling = takes_neighbours = False
    takes_planar_source = rounds_source = False

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        if problem.prologue and not (self.takes_prologue and _is_pointwise(problem)):
            return "it cannot apply a prologue to this layer"
        if problem.prologue and problem.prologue.pooled and not self.takes_pooling:
            return "it cannot pool its input"
        if (problem.expansion or problem.means) and not self.takes_neighbours:
            return "it cannot expand its input or pool its result"
        if problem.planar_source and (problem.quantised or not self.takes_planar_source):
            return "its source and its result must have one layout"
        if problem.src_dtype != problem.dtype and not self.rounds_source:
            return "its source and its result must have one dtype"
        return super().why_unsupported(problem, traits)


def _is_pointwise(p: Problem) -> bool:
    """Return whether the layer is a float 1×1 convolution in NHWC, with no padding or groups."""
    unpadded = all(axis.padded == axis.size for axis in (p.y, p.x))
    return p.reads_channels_last and not p.quantised and p.taps == p.groups == 1 and unpadded
