"""This module is the reference for resampling, in naive NumPy and float64."""

import functools
from typing import Any

import numpy as np

from opkernels._core.device import Device
from opkernels._core.kernel import Kernel, Launch
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import reference
from opkernels._kernels.resample.problem import DTYPES, Problem
from opkernels._kernels.resample.view import DROPPED_BITS, FRACTION, ONE, VIEW_WORDS, Filter


def taps(kind: Filter, view: list[int], i: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the source pixels that output `i` reads, and their weights."""
    origin, step, radius, first, last, begin, _ = view
    centre = origin + (i - begin) * step
    if kind.method == "nearest":
        return np.clip([(centre + ONE // 2) >> FRACTION], first, last), np.ones(1)
    centre = (centre + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS
    pixels = np.arange(((centre - radius) >> FRACTION) + 1, ((centre + radius - 1) >> FRACTION) + 1)
    if not kind.replicates:
        pixels = pixels[(first <= pixels) & (pixels <= last)]
    weights = kind.weight(np.abs(pixels - centre / ONE), radius / ONE)
    pixels, same = np.unique(np.clip(pixels, first, last), return_inverse=True)
    return pixels, np.bincount(same, weights) / weights.sum()


def _filtered(kind: Filter, view: list[int], pixels: np.ndarray) -> np.ndarray:
    """Filter along the first axis, and return only the outputs that are not padding."""
    result = np.empty((view[-1] - view[-2], *pixels.shape[1:]))
    for i in range(len(result)):
        index, weights = taps(kind, view, view[-2] + i)
        result[i] = (pixels[index] * weights[:, None, None]).sum(0)
    return result


def resample(p: Problem, src: Array, views: np.ndarray | None = None) -> np.ndarray:
    """Return the result in float64, before it is rounded."""
    source = p.source
    if p.plain:
        channels = src.reshape(source.images, source.height, source.width, -1)
    else:
        channels = np.stack(reference.colours(p.conversion, source, src), -1)
    common = np.frombuffer(p.view, np.int64).reshape(2, VIEW_WORDS)
    result = np.empty((p.images, *p.size, channels.shape[-1]))
    result[...] = p.fills
    with np.errstate(all="ignore"):
        for n, image in enumerate(result):
            y, x = (common if views is None else views[n].reshape(2, -1)).tolist()
            rows = _filtered(p.filter, y, channels[n if views is None else 0])
            inner = _filtered(p.filter, x, rows.swapaxes(0, 1)).swapaxes(0, 1)
            if source.dtype.kind == "u":
                inner = np.clip(inner, 0, np.iinfo(source.dtype).max)
            image[y[-2] : y[-1], x[-2] : x[-1]] = inner
        result = result * p.gains + p.offsets
    flip_y, flip_x, transposed = p.orientation
    result = result[:, :: -1 if flip_y else 1, :: -1 if flip_x else 1].swapaxes(1, 1 + transposed)
    return (result.transpose(0, 3, 1, 2) if p.channels_first else result).reshape(p.dst.shape)


class Reference(Kernel):
    family, device, name = "resample", "reference", "resample_reference"
    dtypes = DTYPES

    def prepare(self, problem: Problem, param: Any, device: Device) -> Launch:
        def run(src: Array, dst: np.ndarray, workspace: None, views: Array = None) -> None:
            reference.store(resample(problem, src, views), dst)

        return Launch(lambda *arrays: functools.partial(run, *arrays))


KERNELS = (Reference(),)
