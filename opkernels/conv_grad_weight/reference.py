"""This float64 reference sums the products of each tap over all the pixels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.kernel import Launch, unpacked
from opkernels._kernels.conv import reference
from opkernels.conv_grad_weight.param import Gradient, Problem


@np.errstate(all="ignore")
def sums(problem: Problem, sources: Sequence[np.ndarray]) -> np.ndarray:
    p, (*x, gradient) = problem.layer, sources
    gradient = np.moveaxis(gradient, -1, 1) if p.channels_last else gradient
    gradient = gradient.astype(float).reshape(
        p.batch, p.groups, p.group_out, math.prod(a.out for a in p.axes)
    )
    inputs = reference.inputs_by_tap(p, x[0] if x else np.ones(p.dst.shape))
    taps = [np.einsum("ngcp,ngkp->gkc", seen, gradient) for _, seen in inputs]
    return np.stack(taps, 2 if problem.inputs_last else 3).reshape(problem.dst.shape)


class Reference(Gradient):
    device, name = "reference", "grad_weight_reference"

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(over="ignore")
        def run(src: Any, dst: np.ndarray, workspace: None) -> None:
            dst[...] = sums(problem, unpacked(src))

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
