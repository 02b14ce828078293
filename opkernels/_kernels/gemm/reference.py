"""This is the reference for matrix products: it sums them in float64."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS
from opkernels._core.kernel import Launch
from opkernels._kernels.gemm.problem import Gemm, Problem


@np.errstate(all="ignore")
def multiplied(p: Problem, src: Sequence[np.ndarray]) -> np.ndarray:
    a, b = (x.astype(np.float64) for x in src)
    return np.asarray(p.scale * (a.transpose(p.a_axes) @ b.transpose(p.b_axes)))


class Reference(Gemm):
    device, name = "reference", "matmul_reference"
    dtypes = ALL_FLOATS

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(over="ignore")
        def run(src: Sequence[np.ndarray], dst: np.ndarray, workspace: None) -> None:
            dst[...] = multiplied(problem, src)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
