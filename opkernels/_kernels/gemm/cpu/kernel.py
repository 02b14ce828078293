"""This kernel computes batched matrix products on the CPU, with convolution's micro-kernel.

Tiling: a task computes a block of one product, a chunk of the depth at a time. It packs a panel of
`b`, which is `width` columns, as float32, and runs register tiles of `height` rows over it. The
micro-kernel broadcasts the elements of `a` through a table of offsets, so `a` needs no transposing.
It is read in place if it is float32 with dense rows, and is otherwise staged as it lies.

Contract: the arguments are in abi.py. The kernel reads nothing outside `a` and `b`, writes all of
`dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.shuffles import load_transposed
from opkernels._backends.cpu.simd import (
    ZERO,
    Vector,
    gather,
    load_part,
    splat,
    store,
    store_part,
    store_rows,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, SQUARE
from opkernels._kernels.conv.cpu.product import add_stored, microkernel_over_channels, repeated
from opkernels._kernels.gemm.cpu.abi import Arguments, Buffers
from opkernels._kernels.gemm.problem import CHUNK, Matrix


class Chunk(NamedTuple):
    """A chunk is a run of steps along the depth, for a block's rows and one panel."""

    a: Floats
    row_pitch: int  # in `a`
    panel: Floats
    steps: int
    first: bool
    last: bool


def matmul(height: int, width: int, isa: str, src: DType, dst: DType) -> Callable[..., None]:
    stored, result = src.storage, dst.storage
    (copy, transpose), sweep = (
        _packers(min(width, LINE), isa, src),
        _sweeper(height, width, isa, dst),
    )

    def run_task(io: Buffers, args: Arguments, task: int, thread: int) -> None:
        p, workspace = args.product, io.workspace + thread * args.share
        index, task = divmod(task, args.down * args.across)
        top, left = task % args.down * args.block_rows, task // args.down * args.block_columns
        count, right = min(args.block_rows, p.rows - top), min(left + args.block_columns, p.columns)
        a, b = pointer_to(stored, io.a), pointer_to(stored, io.b)
        out = pointer_to(result, io.dst) + (index * p.rows + top) * p.columns
        for axis in range(args.batch_axes):
            index, at = divmod(index, args.batch[3 * axis])
            a, b = a + at * args.batch[3 * axis + 1], b + at * args.batch[3 * axis + 2]

        for number in range(max((p.depth + CHUNK - 1) // CHUNK, 1)):
            k = number * CHUNK
            steps, corner = min(CHUNK, p.depth - k), a + _offset(p.a, top, k)
            inputs, row_pitch = pointer_to(np.float32, corner), p.a.pitch
            if args.staged_pitch:
                lines, length = (count, steps) if p.a.along_depth else (steps, count)
                inputs = workspace + args.staged_start
                row_pitch = args.staged_pitch if p.a.along_depth else 1
                copy(corner, p.a, lines, length, length, inputs, args.staged_pitch)
            chunk = Chunk(inputs, row_pitch, workspace, steps, k == 0, k + CHUNK >= p.depth)
            column, totals = left, workspace + args.totals_start
            while column < right:
                columns, panel = min(width, right - column), b + _offset(p.b, column, k)
                if p.b.along_depth:
                    transpose(panel, p.b, columns, steps, workspace, width)
                else:
                    copy(panel, p.b, steps, columns, width, workspace, width)
                sweep(args, chunk, totals, out + column, count, columns)
                column += width
                if p.depth > CHUNK:
                    totals = totals + args.block_rows * width

    return run_task


@inline
def _offset(matrix: Matrix, at: int, k: int) -> int:
    """Locate the element at depth `k` in row `at` of `a`, or in column `at` of `b`."""
    line, place = (at, k) if matrix.along_depth else (k, at)
    return line * matrix.pitch + place * matrix.step


def _packers(lanes: int, isa: str, dtype: DType) -> tuple[Any, Any]:
    """Return the helpers that copy lines of a matrix as float32, as they lie and transposed."""
    widen = widening(isa, dtype)

    @rowwise
    def widened(raw: Vector) -> Vector:
        return widen(raw)

    @outline
    def copy(
        src: Any, matrix: Matrix, lines: int, length: int, padded: int, dst: Floats, pitch: int
    ) -> None:
        """Copy `length` elements of each line, and fill the line up to `padded` with any values."""
        step = matrix.step
        for line in range(lines):
            start, at = src + line * matrix.pitch, 0
            while at < padded:
                if step == 1:
                    raw = load_part(start + at, lanes, max(length - at, 0))
                else:
                    first = min(at, length - 1)
                    raw = gather(start + first * step, step, lanes, (length - 1 - first) * step)
                store(dst + (line * pitch + at), widen(raw))
                at += lanes

    @outline
    def transpose(
        src: Any, matrix: Matrix, lines: int, length: int, dst: Floats, width: int
    ) -> None:
        """Copy the lines into the columns of a panel. Spare columns repeat the last line."""
        pitch = matrix.pitch
        for strip in range(width // lanes):
            first, k = min(strip * lanes, lines - 1), 0
            start, target = src + first * pitch, dst + strip * lanes
            while k + SQUARE <= length and (strip + 1) * lanes <= lines and matrix.step == 1:
                square = load_transposed(start + k, pitch, lanes, SQUARE)
                store_rows(target + k * width, width, widened(square))
                k += SQUARE
            for rest in range(k, length):
                raw = gather(start + rest * matrix.step, pitch, lanes, (lines - 1 - first) * pitch)
                store(target + rest * width, widen(raw))

    return copy, transpose


def _sweeper(height: int, width: int, isa: str, dtype: DType) -> Any:
    accumulate, narrow = microkernel_over_channels(width), narrowing(isa, dtype)

    @rowwise
    def window(row: int, first: Floats, pitch: int) -> Floats:
        return first + row * pitch

    @rowwise
    def write(total: Vector, row: int, scale: Any, dst: Any, pitch: int, columns: int) -> None:
        store_part(dst + row * pitch, narrow(total * scale), columns)

    def of_height(height: int) -> Any:
        @inline
        def tile(
            args: Arguments, chunk: Chunk, totals: Floats, dst: Any, top: int, columns: int
        ) -> None:
            row, pitch, stored = rows(height), args.product.columns, totals + top * width
            windows = window(row, chunk.a + top * chunk.row_pitch, chunk.row_pitch)
            acc = repeated(row, splat(ZERO, width))
            acc = accumulate(acc, windows, args.offsets, chunk.panel, chunk.steps, stored, 0)
            if not chunk.first:
                acc = add_stored(acc, row, stored, width)
            if chunk.last:
                write(acc, row, args.scale[0], dst + top * pitch, pitch, columns)
            else:
                store_rows(stored, width, acc)

        return tile

    tall, short, single = of_height(height), of_height(height - 2), of_height(1)

    @outline
    def sweep(
        args: Arguments, chunk: Chunk, totals: Floats, dst: Any, count: int, columns: int
    ) -> None:
        """Add a chunk's products for `count` rows to `totals`, or after the last write `dst`."""
        top = 0
        while top + height <= count:
            tall(args, chunk, totals, dst, top, columns)
            top += height
        if top + height - 2 <= count:
            short(args, chunk, totals, dst, top, columns)
            top += height - 2
        for row in range(top, count):
            single(args, chunk, totals, dst, row, columns)

    return sweep
