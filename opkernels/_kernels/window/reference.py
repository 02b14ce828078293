"""This is the reference for window problems: it applies one tap at a time, in float64."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, UINT8
from opkernels._core.kernel import Launch, unpacked
from opkernels._kernels.window.problem import Problem, Window


@np.errstate(all="ignore")
def combine(p: Problem, sources: Sequence[np.ndarray], magnitudes: bool = False) -> np.ndarray:
    """Return the result. With `magnitudes`, sum absolute values."""
    x, *indices = (array.reshape(p.images, -1) for array in sources)
    ys, xs, size = p.y.array(), p.x.array(), np.abs if magnitudes else np.asarray
    shape = (p.images, p.y.outputs, p.x.outputs, p.channels)
    planes = np.arange(p.images * p.channels).reshape(-1, 1, 1, p.channels)
    result = np.full(shape, {"sum": 0.0, "match": p.fill}.get(p.mode, -np.inf))
    best_index = np.full(shape, -1)
    for i, j in np.ndindex(p.y.taps, p.x.taps):
        y_tap, x_tap = ys[:, i, None, None], xs[None, :, j, None]
        present = (y_tap["offset"] >= 0) & (x_tap["offset"] >= 0)
        at = present * (y_tap["offset"] + x_tap["offset"] + np.arange(p.channels))
        value = x[:, at].astype(np.float64) - (p.arithmetic.x_zero if p.arithmetic else 0)
        index = planes * p.area + y_tap["number"] + x_tap["number"]
        if p.mode == "sum":
            result += np.where(present, size(value * y_tap["weight"] * x_tap["weight"]), 0)
        elif p.mode == "match":
            result = np.where(present & (indices[0][:, at] == index), value, result)
        else:
            wins = present & (
                (best_index < 0) | (value > result) | (np.isnan(value) > np.isnan(result))
            )
            result, best_index = np.where(wins, value, result), np.where(wins, index, best_index)
    empty = (ys["offset"][:, :1, None] < 0) | (xs["offset"][:, :1] < 0)
    if p.mode == "sum":
        result = result / (ys["number"][:, :1, None].astype(float) * xs["number"][:, :1])
    result = np.where(empty, p.fill, result)
    if p.arithmetic:
        result = p.arithmetic.rounding(
            result.astype(np.float32) * np.float32(p.arithmetic.x_factor)
        )
    return (best_index if p.mode == "argmax" else result).reshape(p.dst.shape)


class Reference(Window):
    device, name = "reference", "window_reference"
    dtypes = (*ALL_FLOATS, UINT8)

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        @np.errstate(over="ignore")
        def run(src: Any, dst: np.ndarray, workspace: None) -> None:
            dst[...] = combine(problem.with_source_strides((None,)), unpacked(src))

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
