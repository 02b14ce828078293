"""Strided moves on the CPU.

Tiling: `chained` copies a tile of each source into L1, and makes a pass over it for each op, so
one build serves every chain. `transposed` copies squares of rows by columns.

Contract: arguments as in abi.py. The buffers are the workspace and then the array of each walk.
Reads and writes only the move's elements.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.scalar_code import interpreter
from opkernels._backends.cpu.shuffles import transpose
from opkernels._backends.cpu.simd import (
    Vector,
    load,
    load_every,
    load_part,
    splat,
    store,
    store_part,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.strided.cpu.abi import (
    LANES,
    SHARE,
    SQUARE,
    TILE,
    TILE_PITCH,
    WALK_WORDS,
    Arguments,
)

_apply = interpreter(LANES)


def chained(isa: str, src_dtype: DType, dst_dtype: DType) -> Callable[..., None]:
    carrier, widen = src_dtype.storage, widening(isa, src_dtype)
    dst_carrier, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)

    @outline
    def stage(
        tile: Floats, address: int, at: int, down: int, step: int, height: int, width: int
    ) -> None:
        """Each row's last vector overhangs into the next row."""
        for y in range(height):
            first, row = pointer_to(carrier, address) + (at + y * down), tile + y * width
            if step == 1:
                for x in range(0, width, LANES):
                    store(row + x, widen(load_part(first + x, LANES, width - x)))
            elif step == 0:
                for x in range(0, width, LANES):
                    store(row + x, widen(splat(first[0], LANES)))
            else:
                for x in range(0, width, LANES):
                    store(row + x, widen(load_every(first + x * step, step, LANES, width - x)))

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        tiles, top = pointer_to(np.float32, at + WALK_WORDS), 0
        while top < height:
            lines = min(TILE // width, height - top)
            for walk in range(1, a.views):
                down = a.row_steps[walk]
                if walk == 1 or down or top == 0:  # the others still hold what they would get
                    tile, first = tiles + (walk - 1) * TILE_PITCH, at[walk] + top * down
                    stage(tile, arrays[walk], first, down, a.column_steps[walk], lines, width)
            for i in range(a.ops):
                if a.taken[i]:
                    _apply_op(
                        a.functions[i],
                        tiles,
                        tiles + (a.taken[i] - 1) * TILE_PITCH,
                        1,
                        lines * width,
                    )
                else:
                    _apply_op(a.functions[i], tiles, a.values + i * LANES, 0, lines * width)
            down = a.row_steps[0]
            dst = pointer_to(dst_carrier, arrays[0]) + (at[0] + top * down)
            runs, length = (1, lines * width) if down == width else (lines, width)
            for y in range(runs):
                for x in range(0, length, LANES):
                    values = load(tiles + (y * width + x), LANES)
                    store_part(dst + (y * down + x), narrow(values), length - x)
            top += lines

    return _in_blocks(block)


@outline
def _apply_op(function: int, tile: Floats, second: Floats, step: int, size: int) -> None:
    """Work in place. `step` is 0 if the second operand is one vector, and 1 if it is a tile."""
    _apply(function, tile, second, step, (size + LANES - 1) // LANES)


def transposed(isa: str, src_dtype: DType, dst_dtype: DType) -> Callable[..., None]:
    carrier, widen = src_dtype.storage, widening(isa, src_dtype)
    dst_carrier, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)

    @rowwise
    def read(i: int, first: Any, step: int, columns: int, count: int) -> Vector:
        return widen(load_part(first + min(i, columns - 1) * step, SQUARE, count))

    @rowwise
    def write(
        line: Vector, i: int, first: Any, step: int, lines: int, count: int, room: int
    ) -> None:
        if i < lines:
            store_part(first + i * step, narrow(line), max(count, room - i * step))

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        src, dst = (
            pointer_to(carrier, arrays[1]) + at[1],
            pointer_to(dst_carrier, arrays[0]) + at[0],
        )
        across, down = a.column_steps[1], a.row_steps[0]
        for y in range(0, height, SQUARE):
            # Partial stores are slow, so short rows overhang into those that are written next.
            room = (height - y) * width if width == down and width < SQUARE else 0
            for x in range(0, width, SQUARE):
                square = read(rows(SQUARE), src + (x * across + y), across, width - x, height - y)
                first = dst + (y * down + x)
                write(transpose(square), rows(SQUARE), first, down, height - y, width - x, room)

    return _in_blocks(block)


def _in_blocks(block: Any) -> Callable[..., None]:
    """`block` gets where each walk starts."""

    def run_task(buffers: Longs, a: Arguments, task: int, thread: int) -> None:
        at = pointer_to(np.int64, buffers[0]) + thread * SHARE
        task, left = divmod(task, (a.columns + a.block_columns - 1) // a.block_columns)
        first, top = divmod(task, (a.rows + a.block_rows - 1) // a.block_rows)
        first, top, left = first * a.block_sheets, top * a.block_rows, left * a.block_columns
        height, width = min(a.block_rows, a.rows - top), min(a.block_columns, a.columns - left)
        for sheet in range(first, min(first + a.block_sheets, a.sheets)):
            for walk in range(a.views):
                at[walk] = a.starts[walk] + top * a.row_steps[walk] + left * a.column_steps[walk]
            rest = sheet
            for axis in range(a.axes - 1, -1, -1):
                rest, index = divmod(rest, a.sizes[axis])
                for walk in range(a.views):
                    at[walk] += index * a.steps[axis * a.views + walk]
            block(buffers + 1, a, at, height, width)

    return run_task
