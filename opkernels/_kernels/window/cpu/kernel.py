"""This CPU kernel runs windowed reductions.

Tiling: a task is a block of output rows, columns and channels. Each pixel's window is reduced for
one vector of channels at a time.

Contract: abi.py defines the arguments, and ../problem.py the modes. The kernel reads only the
listed taps, and writes every pixel of `dst`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import bytes as b
from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import ZERO, Vector, fma, load, load_part, splat, store_part
from opkernels._core.dtypes import DType
from opkernels._kernels.window.cpu.abi import LANES, Arguments, Buffers


class OutputVector(NamedTuple):
    """This locates one output vector and its taps."""

    image: int
    channel: int
    lanes: int  # channels left in this task, which may be more than one vector
    y: int  # index of the first tap in the y table, as `x` is in the x table
    x: int
    taps_y: int
    taps_x: int


def windows(isa: str, dtype: DType, dst_dtype: DType, mode: str, lanes: int) -> Callable[..., None]:
    """Return the kernel. The mode "select" is "max" on bytes that need no arithmetic."""
    storage, widen, narrow = dtype.storage, widening(isa, dtype), narrowing(isa, dst_dtype)
    result, is_quantised = np.int64 if mode == "argmax" else dst_dtype.storage, not dtype.is_float

    @inline
    def read(io: Buffers, a: Arguments, offset: int, at: OutputVector) -> Vector:
        values = widen(load_part(pointer_to(storage, io.src) + offset, LANES, at.lanes))
        return values - a.constants.floats[0] if is_quantised else values

    def unchanged(values: Vector, a: Arguments) -> Vector:
        return values

    def narrowed(values: Vector, a: Arguments) -> Vector:
        return narrow(values)

    def rounded(values: Vector, a: Arguments) -> Vector:
        return b.rounded(values * a.constants.floats[1], a.constants)

    modes: dict[str, Any] = {"max": _max, "argmax": _argmax, "sum": _sum, "match": _match}
    combine = _select(lanes) if mode == "select" else modes[mode](read)
    finish = inline(
        unchanged if mode in ("argmax", "select") else rounded if is_quantised else narrowed
    )

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        s, (first, top, left) = a.sizes, _corner(a, task)
        end = min(first + a.block_channels, s.channels)
        for row in range(top, min(top + a.block_rows, s.images * s.rows)):
            image, y = divmod(row, s.rows)
            for x in range(left, min(left + a.block_columns, s.columns)):
                dst = pointer_to(result, io.dst) + (row * s.columns + x) * s.pixel_stride
                taps_y, taps_x = a.y.counts[y], a.x.counts[x]
                for c in range(first, end, lanes):
                    at = OutputVector(image, c, end - c, y * s.taps_y, x * s.taps_x, taps_y, taps_x)
                    values = combine(io, a, at, image * s.image + c)
                    store_part(dst + c, finish(values, a), at.lanes)

    return run_task


def blend_bytes() -> Callable[..., None]:
    """Return the kernel for "sum" on bytes, with one or two taps along each axis and no divisor.

    Such sums are exact in any order. So it blends two rows first, and keeps the blended columns for
    all the outputs that lie between them.
    """

    @inline
    def column(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        total = splat(ZERO, LANES)
        for i in range(at.y, at.y + at.taps_y):
            raw = load_part(
                pointer_to(np.uint8, io.src) + (start + a.y.offsets[i]), LANES, at.lanes
            )
            values = b.centred(raw, a.constants.floats[0])
            total = fma(values, splat(a.y.weights[i], LANES), total)
        return total

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        s, (first, top, left) = a.sizes, _corner(a, task)
        end = min(first + a.block_channels, s.channels)
        for row in range(top, min(top + a.block_rows, s.images * s.rows)):
            image, y = divmod(row, s.rows)
            for vector in range(first, end, LANES):
                c = max(min(vector, end - LANES), first)  # The last one overlaps the one before.
                at = OutputVector(image, c, end - c, y * s.taps_y, 0, a.y.counts[y], 0)
                start, near_at, far_at = image * s.image + c, -1, -1
                near = far = splat(ZERO, LANES)
                for x in range(left, min(left + a.block_columns, s.columns)):
                    i, has_two = x * s.taps_x, a.x.counts[x] > 1
                    if a.x.offsets[i] != near_at:
                        near_at = a.x.offsets[i]
                        near = far if near_at == far_at else column(io, a, at, start + near_at)
                    total = near * a.x.weights[i]
                    if has_two:
                        if a.x.offsets[i + 1] != far_at:
                            far_at = a.x.offsets[i + 1]
                            far = column(io, a, at, start + far_at)
                        total = fma(far, splat(a.x.weights[i + 1], LANES), total)
                    dst = pointer_to(np.uint8, io.dst) + (
                        (row * s.columns + x) * s.pixel_stride + c
                    )
                    store_part(dst, b.rounded(total * a.constants.floats[1], a.constants), at.lanes)

    return run_task


@inline
def _corner(a: Arguments, task: int) -> tuple[int, int, int]:
    """Return a task's first channel, row and column."""
    s = a.sizes
    block, first = divmod(task, (s.channels + a.block_channels - 1) // a.block_channels)
    block, left = divmod(block, (s.columns + a.block_columns - 1) // a.block_columns)
    return first * a.block_channels, block * a.block_rows, left * a.block_columns


@inline
def _planes(a: Arguments, at: OutputVector) -> Vector:
    """Return the index of the first pixel of each lane's plane."""
    return load(a.lane_offsets, LANES) + (at.image * a.sizes.channels + at.channel) * a.sizes.area


def _max(read: Any) -> Any:
    @inline
    def combine(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        best = splat(np.float32(-np.inf) if at.taps_y * at.taps_x else a.fill[0], LANES)
        for i in range(at.y, at.y + at.taps_y):
            row = start + a.y.offsets[i]
            for j in range(at.x, at.x + at.taps_x):
                best = f.maximum(best, read(io, a, row + a.x.offsets[j], at))
        return best

    return combine


def _select(lanes: int) -> Any:
    @inline
    def combine(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        best = splat(np.uint8(0), lanes)
        for i in range(at.y, at.y + at.taps_y):
            row = pointer_to(np.uint8, io.src) + (start + a.y.offsets[i])
            for j in range(at.x, at.x + at.taps_x):
                best = b.greater(best, load_part(row + a.x.offsets[j], lanes, at.lanes))
        return best

    return combine


def _argmax(read: Any) -> Any:
    @inline
    def combine(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        if not at.taps_y * at.taps_x:
            return splat(np.int64(-1), LANES)
        best = splat(np.float32(-np.inf), LANES)
        best_index = splat(np.int32(a.y.numbers[at.y] + a.x.numbers[at.x]), LANES)
        for i in range(at.y, at.y + at.taps_y):
            for j in range(at.x, at.x + at.taps_x):
                values = read(io, a, start + a.y.offsets[i] + a.x.offsets[j], at)
                number = splat(np.int32(a.y.numbers[i] + a.x.numbers[j]), LANES)
                best_index = f.if_beats(values, best, number, best_index)
                best = f.maximum(best, values)
        return _planes(a, at) + f.as_longs(best_index)

    return combine


def _sum(read: Any) -> Any:
    @inline
    def combine(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        total = splat(ZERO if at.taps_y * at.taps_x else a.fill[0], LANES)
        for i in range(at.y, at.y + at.taps_y):
            row, row_sum = start + a.y.offsets[i], splat(ZERO, LANES)
            for j in range(at.x, at.x + at.taps_x):
                row_sum = fma(
                    read(io, a, row + a.x.offsets[j], at), splat(a.x.weights[j], LANES), row_sum
                )
            total = fma(row_sum, splat(a.y.weights[i], LANES), total)
        divisor = a.y.numbers[at.y] * a.x.numbers[at.x]
        if divisor > 1 and at.taps_y * at.taps_x:
            total = f.divide(total, splat(np.float32(divisor), LANES))
        return total

    return combine


def _match(read: Any) -> Any:
    @inline
    def combine(io: Buffers, a: Arguments, at: OutputVector, start: int) -> Vector:
        values, planes = splat(a.fill[0], LANES), _planes(a, at)
        for i in range(at.y, at.y + at.taps_y):
            for j in range(at.x, at.x + at.taps_x):
                offset, index = (
                    start + a.y.offsets[i] + a.x.offsets[j],
                    a.y.numbers[i] + a.x.numbers[j],
                )
                indices = load_part(io.indices + offset, LANES, at.lanes)
                values = f.if_same(indices, planes + index, read(io, a, offset, at), values)
        return values

    return combine
