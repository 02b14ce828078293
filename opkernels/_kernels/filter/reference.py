"""This is the reference for filters: it adds one term at a time, in float64."""

import functools
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import BOOL
from opkernels._core.geometry import bordered
from opkernels._core.kernel import Launch
from opkernels._kernels.filter.problem import Filter, Problem


@np.errstate(all="ignore")
def sums(p: Problem, src: np.ndarray, magnitudes: bool = False) -> np.ndarray:
    """Return the result before its last rounding. With `magnitudes`, sum absolute values."""
    size: Any = np.abs if magnitudes else np.asarray
    x = size(src.reshape(p.outer, *p.sizes, p.inner).astype(np.float64))
    for i, each in enumerate(p.passes):
        if i and p.rounds_between and not magnitudes:
            x = rounded(p, x).astype(np.float64)
        shape = list(x.shape)
        for number in each.axes:
            axis = p.axes[number]
            at = bordered(np.arange(axis.padded) - axis.before, axis.size, each.border)
            x, shape[1 + number] = x.take(at, 1 + number), axis.out
            x.swapaxes(0, 1 + number)[at < 0] = size(p.settings.fill)
        total = np.zeros(shape)
        for place, weight, mirror, sign in zip(*p.terms(each), strict=True):
            seen, other = (x[:, *map(slice, at, at + shape[1:4])] for at in (place, mirror))
            total += (seen + size(sign) * other if sign else seen) * size(weight)
        x = total / each.divisor
    return (x + size(p.settings.delta)).reshape(p.result.shape)


@np.errstate(all="ignore")
def rounded(p: Problem, x: np.ndarray) -> np.ndarray:
    """Convert to the result's dtype. An integer is 0 for NaN, and if truncated for Inf as well."""
    dtype = p.result.dtype
    if dtype.is_float:
        return x.astype(dtype.numpy)
    if p.truncates or dtype == BOOL:
        return np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64).astype(dtype.numpy)
    return np.rint(np.clip(np.where(x == x, x, 0), *saturation(p))).astype(dtype.numpy)


def saturation(p: Problem) -> tuple[float, float]:
    """Return the range to which an integer result is clamped, unless it is truncated."""
    if p.result.dtype.kind not in "iu":
        return 0.0, 0.0
    limits = p.result.dtype.limits
    return float(max(limits.min, -(2**53))), float(min(limits.max, 2**53))


class Reference(Filter):
    device, name = "reference", "filter_reference"

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        def run(src: np.ndarray, dst: np.ndarray, workspace: None) -> None:
            dst[...] = rounded(problem, sums(problem, src))

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
