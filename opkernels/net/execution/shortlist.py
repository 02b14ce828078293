"""This module chooses a convolution's kernel for a new shape without rating every kernel again.

The choice is a pure function of its arguments, so the shapes that came before cannot change it.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

from opkernels._core.geometry import Axis
from opkernels._core.kernel import Kernel, candidates
from opkernels._kernels.conv.problem import Problem
from opkernels.conv2d import choice

# Each Winograd tile needs weights of its own, and the best tile changes every few pixels. So if the
# size is free, a layer with many weights keeps to the small tiles, which lose little.
MANY_WEIGHTS, SMALL_TILE = 100_000, 4
LARGE = 8, 240, 240  # a batch and an output's sides, which most tiles divide
MARGIN = 0.8  # A cost model may rate a small image a little better, as when it fits in a cache.
FINALISTS = 4
_SETTINGS = [f.name for f in dataclasses.fields(Problem) if f.name not in ("batch", "y", "x")]
_settings_of = operator.attrgetter(*_SETTINGS)
_Layer = tuple[Any, ...]  # all of a problem but its sizes


@functools.lru_cache(2048)
def cheapest(p: Problem, kind: str, traits: Any, any_size: bool) -> Kernel | None:
    """Return the kernel to use, or None if none on the shortlist can run the problem.

    `any_size` says that the image's size is free, and not one that the graph declares.
    """
    if kind == "reference" or len(p.axes) != 2:
        return None
    y, x = [(a.taps, a.stride, a.dilation, a.before + a.after > 0) for a in (p.y, p.x)]
    layer = _settings_of(p), y, x
    small_tiles = any_size and p.groups * p.group_out * p.depth >= MANY_WEIGHTS
    if kind == "cpu" or (kind == "opencl" and traits.is_cpu):
        ranked = _by_bound(layer, kind, traits, small_tiles)
    else:
        batch = _power_of_two(p.batch)
        if any_size:
            near = _problem(layer, batch, _power_of_two(p.y.out), _power_of_two(p.x.out))
        else:
            near = dataclasses.replace(p, batch=batch)
        ranked = _finalists(near, kind, traits, small_tiles)
    best, pixels = (math.inf, 0, None), p.pixels
    for rate, order, kernel in ranked:
        if rate * pixels > best[0]:
            break
        if rate * pixels + kernel.least_cost <= best[0] and not kernel.why_unsupported(p, traits):
            best = min(best, (kernel.cost(p, traits), order, kernel))
    return best[2]


@functools.lru_cache(1024)
def _by_bound(layer: _Layer, kind: str, traits: Any, small_tiles: bool) -> list[Any]:
    """Return (bound for each pixel, order, kernel) for each kernel, with the lowest bound first.

    A kernel is at its best on a large image, where no tile is partly empty. So its cost for each
    pixel there bounds its cost at any size, and most kernels need never be rated again.
    """
    large, tiny, ranked = _problem(layer, *LARGE), _problem(layer, 1, 1, 1), []
    for order, kernel in enumerate(kernels(kind, traits, small_tiles)):
        if not kernel.why_unsupported(large, traits):
            cost = kernel.cost(large, traits) - kernel.least_cost
            ranked.append((MARGIN * cost / large.pixels, order, kernel))
        elif not kernel.why_unsupported(tiny, traits):
            ranked.append((0.0, order, kernel))
    return sorted(ranked)


@functools.lru_cache(4096)
def _finalists(near: Problem, kind: str, traits: Any, small_tiles: bool) -> list[Any]:
    """Return the kernels that are cheapest for a problem of about the same size, with no bounds.

    Bounds rule out little on a GPU, where latency dominates the cost of a small image.
    """
    rated = sorted(
        (kernel.cost(near, traits), order, kernel)
        for order, kernel in enumerate(kernels(kind, traits, small_tiles))
        if not kernel.why_unsupported(near, traits)
    )
    return [(0.0, order, kernel) for _, order, kernel in rated[:FINALISTS]]


@functools.lru_cache(64)
def kernels(kind: str, traits: Any, small_tiles: bool = False) -> list[Kernel]:
    tiled: Any = choice.kernels("winograd") if small_tiles else ()
    large = {k for k in tiled if max(k.y.outputs, k.x.outputs) > SMALL_TILE}
    return [k for k in candidates(choice.OPERATOR.kernels(), kind, traits) if k not in large]


def _problem(layer: _Layer, batch: int, height: int, width: int) -> Problem:
    settings, y, x = layer
    fields = dict(zip(_SETTINGS, settings, strict=True))
    return Problem(batch, _axis(height, *y), _axis(width, *x), **fields)


def _axis(outputs: int, taps: int, stride: int, dilation: int, is_padded: bool) -> Axis:
    padding = max((taps - 1) * dilation // 2, 1) * is_padded
    axis = Axis.transposed(outputs, taps, stride, dilation, (padding, padding))
    return axis._replace(size=max(axis.size, 1))


def _power_of_two(size: int) -> int:
    return 1 << round(math.log2(max(size, 1)))
