"""This is the reference for the norms: it evaluates their definitions in float64."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core import activations
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.kernel import Launch
from opkernels._kernels.norm.problem import GroupProblem, Norm


@np.errstate(all="ignore")
def normalised(p: Any, src: np.ndarray) -> np.ndarray:
    """Return the normalised matrix, before its scale and bias."""
    grouped = isinstance(p, GroupProblem)
    box = (p.images, p.pixels, p.groups, -1) if grouped else (p.rows, 1, 1, -1)
    x, kind = src.astype(np.float64).reshape(box), "layer" if grouped else p.kind
    if kind == "layer":
        x = x - x.mean((1, 3), keepdims=True)
    if kind in ("layer", "rms"):
        y = x / np.sqrt((x * x).mean((1, 3), keepdims=True) + p.epsilon)
    else:
        size = np.maximum(np.linalg.norm(x, int(kind[1]), 3, keepdims=True), p.epsilon)
        y = x * np.where(size == 0, 0, 1 / size)
    return y.reshape(p.rows, p.columns)


@dataclass(frozen=True, repr=False)
class Reference(Norm):
    family: str
    device, dtypes = "reference", ALL_FLOATS

    @property
    def name(self) -> str:
        return f"{self.family}_reference"

    def prepare(self, problem: Any, param: Any, device: Device) -> Launch:
        @np.errstate(all="ignore")
        def run(src: np.ndarray, dst: np.ndarray, workspace: None) -> None:
            scale, bias, *slopes = problem.constants(np.float64).reshape(-1, problem.columns)
            y = normalised(problem, src) * scale + bias
            if slopes:
                y = activations.evaluate(problem.activation, y, *slopes)
            dst[...] = y.reshape(dst.shape)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference("layer_norm"), Reference("group_norm"))
