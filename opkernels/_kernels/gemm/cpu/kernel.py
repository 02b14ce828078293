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
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import (
    ZERO,
    Vector,
    splat,
    store_part,
    store_rows,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.product import add_stored, microkernel_over_channels, repeated
from opkernels._kernels.gemm.cpu.abi import Arguments, Buffers
from opkernels._kernels.gemm.cpu.operands import block_finder, offset, packers
from opkernels._kernels.gemm.problem import CHUNK


class Chunk(NamedTuple):
    """A chunk is a run of steps along the depth, for a block's rows and one panel."""

    a: Floats
    row_pitch: int  # in `a`
    panel: Floats
    steps: int
    first: bool
    last: bool


def matmul(height: int, width: int, isa: str, src: DType, dst: DType) -> Callable[..., None]:
    copy, transpose = packers(min(width, LINE), isa, src)
    find_block, sweep = block_finder(src, dst), _sweeper(height, width, isa, dst)

    def run_task(io: Buffers, args: Arguments, task: int, thread: int) -> None:
        p, workspace = args.product, io.workspace + thread * args.share
        a, b, out, top, count, left, right = find_block(io, args, task)

        for number in range(max((p.depth + CHUNK - 1) // CHUNK, 1)):
            k = number * CHUNK
            steps, corner = min(CHUNK, p.depth - k), a + offset(p.a, top, k)
            inputs, row_pitch = pointer_to(np.float32, corner), p.a.pitch
            if args.staged_pitch:
                lines, length = (count, steps) if p.a.along_depth else (steps, count)
                inputs = workspace + args.staged_start
                row_pitch = args.staged_pitch if p.a.along_depth else 1
                copy(corner, p.a, lines, length, length, inputs, args.staged_pitch)
            chunk = Chunk(inputs, row_pitch, workspace, steps, k == 0, k + CHUNK >= p.depth)
            column, totals = left, workspace + args.totals_start
            while column < right:
                columns, panel = min(width, right - column), b + offset(p.b, column, k)
                if p.b.along_depth:
                    transpose(panel, p.b, columns, steps, workspace, width)
                else:
                    copy(panel, p.b, steps, columns, width, workspace, width)
                sweep(args, chunk, totals, out + column, count, columns)
                column += width
                if p.depth > CHUNK:
                    totals = totals + args.block_rows * width

    return run_task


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
