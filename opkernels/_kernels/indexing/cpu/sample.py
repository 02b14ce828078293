"""This CPU kernel samples feature maps at the points of a grid.

Tiling: a task takes `block` points. It works out a point's taps once, in the workspace, and then
weighs its channels in vectors.

Contract: ../sample.py defines the arguments. The kernel reads only pixels of `src`, whatever the
coordinates, and writes all of `dst`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Floats, Longs
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import fma, load, load_part, splat, store, store_part
from opkernels._core.dtypes import DType
from opkernels._kernels.indexing.sample import FARTHEST, PADDINGS, SHARPNESS, Sizes

LANES = 16
ZEROS, BORDER, REFLECTION = range(len(PADDINGS))
ZERO, HALF, ONE, TWO, NAN, FAR, A = np.array([0, 0.5, 1, 2, np.nan, FARTHEST, SHARPNESS], "f")


class Buffers(NamedTuple):
    dst: Bytes
    src: Bytes
    grid: Bytes
    workspace: Floats  # 64 for each thread


@inline
def _clamped(x: np.float32) -> np.float32:
    return (x if x < FAR else FAR) if x > -FAR else -FAR


@inline
def _padded(s: Sizes, i: int, size: int) -> int:
    if 0 <= i < size:
        return i
    if s.padding != REFLECTION:
        return -1 if s.padding == ZEROS else 0 if i < 0 else size - 1
    period = max(2 * (size - s.aligned), 1)
    i %= period
    return i if i < size else period - i - 1 + s.aligned


def sample(isa: str, dtype: DType, grid_dtype: DType, taps: int) -> Callable[..., None]:
    storage, widen, narrow = dtype.storage, widening(isa, dtype), narrowing(isa, dtype)
    grid_storage, widen_grid = grid_dtype.storage, widening(isa, grid_dtype)

    @inline
    def find_taps(s: Sizes, given: np.float32, size: int, pixels: Longs, weights: Floats) -> None:
        extent, shift = np.float32(size - s.aligned), np.float32(1 - s.aligned)
        at = _clamped(((given + ONE) * extent - shift) * HALF) if extent else ZERO
        nearest = round(at)
        whole = nearest - 1 if taps > 1 and nearest > at else nearest
        for tap in range(taps):
            offset = tap - (taps - 1) // 2
            d = abs(at - np.float32(whole) - np.float32(offset))
            pixels[tap] = _padded(s, whole + offset, size)
            if taps < 4:
                weights[tap] = ONE if taps == 1 else ONE - d
            elif 0 <= offset <= 1:
                weights[tap] = ((A + TWO) * d - (A + TWO + ONE)) * d * d + ONE
            else:
                weights[tap] = A * (d - ONE) * (d - TWO) * (d - TWO)

    def run_task(io: Buffers, s: Sizes, task: int, thread: int) -> None:
        given = io.workspace + 64 * thread
        weights, pixels = given + 8, pointer_to(np.int64, given + 16)
        for point in range(task * s.block, min((task + 1) * s.block, s.points)):
            store(given, widen_grid(load(pointer_to(grid_storage, io.grid) + 2 * point, 2)))
            find_taps(s, given[0], s.width, pixels, weights)
            find_taps(s, given[1], s.height, pixels + 4, weights + 4)
            start = NAN if given[0] != given[0] or given[1] != given[1] else ZERO
            top = point // s.points_per_image * s.height
            for c in range(0, s.channels, LANES):
                total, src = splat(start, LANES), pointer_to(storage, io.src) + c
                for i in range(taps):
                    for j in range(taps):
                        if pixels[4 + i] >= 0 and pixels[j] >= 0:
                            at = ((top + pixels[4 + i]) * s.width + pixels[j]) * s.channels
                            values = widen(load_part(src + at, LANES, s.channels - c))
                            total = fma(values, splat(weights[4 + i] * weights[j], LANES), total)
                dst = pointer_to(storage, io.dst) + (point * s.channels + c)
                store_part(dst, narrow(total), s.channels - c)

    return run_task
