"""This kernel computes batched matrix products on the CPU's matrix unit.

Tiling: a task computes a block of one product, a chunk of the depth at a time. It splits the
block's rows of `a` into pieces, then packs one panel of 32 columns of `b` after another, and runs
the micro-kernel down each. Both operands pass through a square of 32 by 32 float32 on the stack,
which takes care of their dtype and their strides.

Contract: the arguments are in abi.py. The kernel reads nothing outside `a` and `b`, writes all of
`dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, on_stack, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.shuffles import interleave, split
from opkernels._backends.cpu.simd import Vector, load, load_part, store, store_part, store_rows
from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS
from opkernels._backends.cpu.tiles import claim_tiles, release_tiles
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.tile_formats import SIDE, Format
from opkernels._kernels.conv.cpu.tile_product import (
    Rows,
    clear_sums,
    microkernel_on_tiles,
    splitter,
    store_sums,
)
from opkernels._kernels.gemm.cpu.abi import Arguments, Buffers
from opkernels._kernels.gemm.cpu.operands import block_finder, offset, packers
from opkernels._kernels.gemm.problem import CHUNK, Matrix

_SQUARE, _TILE = SIDE * SIDE, TILE_BYTES // 2  # in elements


def matmul(isa: str, src: DType, dst: DType, form: Format, emulated: bool) -> Callable[..., None]:
    find_block, (pack_rows, pack_columns) = block_finder(src, dst), _packers(isa, src, form)
    step, narrow = microkernel_on_tiles(form), narrowing(isa, dst, may_flush=True)
    pieces, step_bytes = form.pieces, form.step_bytes

    def run_task(io: Buffers, args: Arguments, task: int, thread: int) -> None:
        p, workspace = args.product, io.workspace + thread * args.share
        a, b, out, top, count, left, right = find_block(io, args, task)
        panel = pointer_to(np.uint8, workspace)
        staged = pointer_to(np.uint8, workspace + args.staged_start)
        plane, sums = 4 * args.staged_pitch, on_stack(np.float32, _SQUARE)
        tiles = claim_tiles(emulated)
        for number in range(max((p.depth + CHUNK - 1) // CHUNK, 1)):
            k = number * CHUNK
            depth, totals = min(CHUNK, p.depth - k), workspace + args.totals_start
            pack_rows(a + offset(p.a, top, k), p.a, count, depth, staged, plane)
            for column in range(left, right, SIDE):
                columns = min(SIDE, right - column)
                pack_columns(b + offset(p.b, column, k), p.b, columns, depth, panel)
                for row in range(0, count, SIDE):
                    upper, has_lower = staged + row * TILE_ROW_BYTES, row + TILE_ROWS < count
                    lower, has_right = upper + TILE_BYTES, columns > TILE_ROWS
                    at = Rows(upper, lower, TILE_ROW_BYTES, plane, has_lower, has_right)
                    clear_sums(tiles)
                    for i in range((depth + SIDE - 1) // SIDE):
                        step(tiles, at, i * pieces * plane, panel + i * step_bytes, panel, 0)
                    store_sums(tiles, at, sums)
                    for i in range(row, min(row + SIDE, count)):
                        total = load(sums + (i - row) * SIDE, SIDE)
                        if k:
                            total = total + load(totals + i * SIDE, SIDE)
                        if k + CHUNK < p.depth:
                            store(totals + i * SIDE, total)
                        else:
                            result = narrow(total * args.scale[0])
                            store_part(out + (i * p.columns + column), result, columns)
                if p.depth > CHUNK:
                    totals = totals + args.block_rows * SIDE
        release_tiles(tiles)

    return run_task


def _packers(isa: str, dtype: DType, form: Format) -> tuple[Any, Any]:
    """Return the helpers that lay out rows of `a` and columns of `b` for the micro-kernel."""
    copy, transpose = packers(LINE, isa, dtype)
    pieces, in_pieces = form.pieces, splitter(form.pieces)

    @outline
    def pack_rows(src: Any, a: Matrix, count: int, depth: int, dst: Any, plane: int) -> None:
        square, dst = on_stack(np.float32, _SQUARE), pointer_to(np.uint16, dst)
        for top in range(0, count, SIDE):
            for k in range(0, depth, SIDE):
                corner = src + offset(a, top, k)
                height, length = min(SIDE, count - top), min(SIDE, depth - k)
                if a.along_depth:
                    copy(corner, a, height, length, SIDE, square, SIDE)
                else:
                    transpose(corner, a, length, height, square, SIDE)
                first = dst + (k // SIDE * pieces * plane // 2 + top * SIDE)
                for row in range(height):
                    values = load_part(square + row * SIDE, SIDE, length)
                    store_rows(first + row * SIDE, plane // 2, in_pieces(values))

    @rowwise
    def store_words(even: Vector, odd: Vector, piece: int, dst: Any) -> None:
        store_rows(dst + 2 * piece * _TILE, _TILE, split(interleave((even, odd)), SIDE))

    @inline
    def read(square: Floats, k: int, length: int) -> Any:
        return in_pieces(load_part(square + k * SIDE, SIDE, SIDE if k < length else 0))

    @outline
    def pack_columns(src: Any, b: Matrix, columns: int, depth: int, dst: Any) -> None:
        square, dst = on_stack(np.float32, _SQUARE), pointer_to(np.uint16, dst)
        for k in range(0, depth, SIDE):
            corner, length = src + offset(b, 0, k), min(SIDE, depth - k)
            if b.along_depth:
                transpose(corner, b, columns, length, square, SIDE)
            else:
                copy(corner, b, length, columns, SIDE, square, SIDE)
            for row in range(TILE_ROWS):
                even, odd = read(square, 2 * row, length), read(square, 2 * row + 1, length)
                store_words(even, odd, rows(pieces), dst + row * SIDE)
            dst = dst + 2 * pieces * _TILE

    return pack_rows, pack_columns
