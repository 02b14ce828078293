"""This module plans a filter by FFT, for every device.

A tile is a box of one channel of the padded source. Its rows are laid end to end, and so are those
of the flipped weights, with the same pitches. One 1-D FFT of ../fft/roots.py then serves any rank,
and only a tile's whole size needs to be a power of two. Outputs whose windows wrap are discarded.

The FFT's errors are at most NOISE × max|x| × Σ|w| in float64. Unless FFT was asked for by name, an
output smaller than MARGIN times that is stored as NaN or Inf, and the direct kernel recomputes
all those. If the tile and the weights hold whole numbers, the outputs are rounded instead.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._core.integers import ceil_div
from opkernels._core.tensor import Shape
from opkernels._kernels.filter.problem import Filter, Problem

NOISE, MARGIN = 128 * 2.0**-53, 1 + 1 / 1e-5
MIN_LEVELS, MAX_LEVELS = 10, 27  # A tile has 2 ** levels numbers.
CACHED_LEVELS = 17  # Each level past this costs more, since the tile no longer fits the cache.
LARGE_LEVELS = 21  # A tile has more levels than this only if the weights need them.


class Tiling(NamedTuple):
    levels: int
    sides: Shape  # of a tile
    counts: Shape  # of tiles along z, y and x

    @property
    def size(self) -> int:
        return 1 << self.levels

    @property
    def work(self) -> float:
        """Estimate one channel's time, in levels of one number. The weights take half a tile's."""
        levels = self.levels + 6 + 3 * max(self.levels - CACHED_LEVELS, 0)
        return (math.prod(self.counts) + 0.5) * self.size * levels

    @classmethod
    def of(cls, p: Problem) -> "Tiling":
        return _cheapest(tuple(a.out for a in p.axes), tuple(a.taps for a in p.axes))


@functools.lru_cache(64)
def _cheapest(outs: Shape, taps: Shape) -> Tiling:
    least = max((math.prod(taps) - 1).bit_length(), MIN_LEVELS)
    steps = (
        {
            ceil_div(out, count)
            for count in (*range(1, 9), *np.geomspace(9, max(out, 9), 12).astype(int).tolist())
        }
        for out in outs[:2]
    )
    found = []
    for (deep, high), levels in itertools.product(
        itertools.product(*map(sorted, steps)), range(least, max(LARGE_LEVELS, least + 1) + 1)
    ):
        depth, height = deep + taps[0] - 1, high + taps[1] - 1
        if (wide := min((1 << levels) // (depth * height) - taps[2] + 1, outs[2])) > 0:
            counts = tuple(map(ceil_div, outs, (deep, high, wide)))
            found.append(Tiling(levels, (depth, height, wide + taps[2] - 1), counts))
    return min(found, key=lambda tiling: tiling.work)


def is_guarded(p: Problem) -> bool:
    return p.settings.method != "fft" and p.result.dtype.is_float


def precision(p: Problem) -> DType:
    """Return the dtype of the FFT. Rounding to a byte hides float32's errors."""
    dtypes = p.source.dtype, p.result.dtype
    is_coarse = all(d.itemsize <= (4 if d.is_float else 1) for d in dtypes) and not p.truncates
    return FLOAT32 if is_coarse and not is_guarded(p) else FLOAT64


def noise(p: Problem) -> float:
    """Return the bound on the errors, for inputs up to 1."""
    return NOISE * float(np.abs(p.passes[0].weights).sum())


def flipped_weights(p: Problem) -> np.ndarray:
    """Return the weights as (z, y, x), scaled for an inverse that is not normalised."""
    weights = p.passes[0].weights.reshape([axis.taps for axis in p.axes])
    return np.ascontiguousarray(np.flip(weights)) * (2 / Tiling.of(p).size)


class Spectral(Filter):
    transforms, tile = True, (32, 32)

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        p = problem
        if len(p.passes) > 1 or p.passes[0].divisor > 1 or p.settings.method == "direct":
            return "it takes one pass, for which FFT is allowed"
        if math.prod(p.passes[0].taps) > 1 << MAX_LEVELS - 1:
            return f"it takes up to 2**{MAX_LEVELS - 1} weights"
        if not p.result.dtype.is_float and (p.is_strict or NOISE * p.bound > 0.25):
            return "its errors could change an integer"
        if not p.result.dtype.is_float and p.source.dtype.is_float:
            return "it cannot mark an integer for repair"
        if precision(p) == FLOAT64 and not getattr(traits, "has_float64", True):
            return "it needs float64, which the device lacks"
        return None

    def cost(self, problem: Problem, traits: Any) -> float:
        """Return the time in the direct kernels' unit, which is one byte of one product."""
        each = Tiling.of(problem).work * problem.outer * problem.inner
        return self.level_cost * each * precision(problem).itemsize + self.least_cost

    level_cost: float
