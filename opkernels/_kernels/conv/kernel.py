"""This module defines the base class of the convolution kernels of every device."""

from typing import Any

from opkernels._core.kernel import Kernel
from opkernels._kernels.conv.problem import Problem


class ConvKernel(Kernel):
    family = "conv"
    # See the fields of `Problem` and of `Prologue`.
    takes_prologue = takes_pooling = takes_neighbours = False
    takes_planar_source = rounds_source = False
    takes_volumes = takes_borders = False
    folds_volumes = False  # If so, all but its loads and stores see a volume as `as_planes` does.

    def as_run(self, problem: Problem) -> Problem:
        return problem.as_planes() if self.folds_volumes else problem

    def packing_cost(self, problem: Problem) -> float | None:
        """Return what live weights add to `cost`, beyond a copy, or None if it cannot take them."""
        return 0.0

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        problem = self.as_run(problem)
        if (problem.is_volume or problem.folded) and not self.takes_volumes:
            return "it takes one or two dimensions"
        if problem.border != "zeros" and not self.takes_borders:
            return "it pads only with zeros"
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
    unpadded = all(axis.padded == axis.size for axis in p.axes) and p.is_plain
    return p.reads_channels_last and not p.quantised and p.taps == p.groups == 1 and unpadded
