"""This is the reference for reductions: NumPy's, in float64 or int64."""

import functools
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import FLOAT64
from opkernels._core.kernel import Launch
from opkernels._kernels.reduce.problem import KINDS, Problem, Reduce, identity

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "greater": np.maximum,
    "lesser": np.minimum,
    "log_add_exp": np.logaddexp,
}


@np.errstate(all="ignore")
def reduced(p: Problem, src: np.ndarray) -> np.ndarray:
    combine, before, after = KINDS[p.kind]
    x: Any = src.astype(np.float64 if p.source.dtype.is_float else np.int64)
    if p.scan:
        x = np.moveaxis(x, p.axes[0], 0)[:: -1 if p.scan.reverse else 1]
        y = np.cumsum(np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if p.scan.exclusive else x, 0)
        return np.moveaxis(y[:: -1 if p.scan.reverse else 1], 0, p.axes[0])
    x = np.abs(x) if before == "absolute" else x * x if before == "square" else x
    start = identity(combine, p.source.dtype)
    y = np.asarray(_UFUNCS[combine].reduce(x, p.axes, keepdims=True, initial=start))
    finish: dict[str, Any]
    if p.source.dtype.is_float:
        finish = {"average": lambda y: y / p.count, "root": np.sqrt, "logarithm": np.log}
    else:  # Results are rounded towards zero. What has no root or logarithm gives 0.
        finish = {
            "average": lambda y: (y - np.fmod(y, max(p.count, 1))) // max(p.count, 1),
            "root": _whole_root,
            "logarithm": lambda y: np.log(np.maximum(y, 1).astype(np.float32)).astype(np.int64),
        }
    return np.asarray(finish[after](y)) if after in finish else y


def _whole_root(y: np.ndarray) -> np.ndarray:
    root = np.sqrt(np.maximum(y, 0)).astype(np.int64)
    return root - (root * root > np.maximum(y, 0))


class Reference(Reduce):
    device, name = "reference", "reduce_reference"
    dtypes = (*Reduce.dtypes, FLOAT64)

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(over="ignore")
        def run(src: np.ndarray, dst: np.ndarray, workspace: None) -> None:
            dst[...] = reduced(problem, src)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
