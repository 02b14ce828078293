"""This is the reference for softmax and LRN: it evaluates their definitions in float64."""

import functools
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.kernel import Launch
from opkernels._kernels.normalise.problem import Normalise, Problem


@np.errstate(all="ignore")
def normalised(p: Problem, src: np.ndarray) -> np.ndarray:
    x = src.astype(np.float64).reshape(p.box)
    if p.mode == "lrn":
        squares = np.pad(x * x, ((0, 0), p.reach, (0, 0)))
        sums = sum(squares[:, i : i + p.box[1]] for i in range(sum(p.reach) + 1))
        y = x * (p.bias + p.gain * sums) ** p.power
    else:
        x = x - x.max(1, keepdims=True)
        rest = np.where(x == 0, 0, np.exp(x)).sum(1, keepdims=True)
        rest += (x == 0).sum(1, keepdims=True) - 1
        y = np.exp(x) / (1 + rest) if p.mode == "softmax" else x - np.log1p(rest)
    return y.reshape(src.shape)


class Reference(Normalise):
    device, name = "reference", "normalise_reference"
    dtypes = ALL_FLOATS

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(over="ignore")
        def run(src: np.ndarray, dst: np.ndarray, workspace: None) -> None:
            dst[...] = normalised(problem, src)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
