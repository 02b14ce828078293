"""These CPU kernels run strided copies.

Tiling: `chained` stages a tile of each source in L1 as float32, and makes one pass over the tile
per op, so one build serves every chain. `transposed` transposes square blocks in registers.

Contract: abi.py defines the arguments. The buffers are the workspace and then each view's array.
The kernels read and write only the copy's elements.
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
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.strided.copies import FLOAT32_CODE
from opkernels._kernels.strided.cpu.abi import (
    LANES,
    OFFSET_WORDS,
    SQUARE,
    TILE,
    TILE_PITCH,
    WORDS_PER_THREAD,
    Arguments,
)

_apply = interpreter(LANES)


def _stager(isa: str, dtype: DType) -> Any:
    storage, widen = dtype.storage, widening(isa, dtype)

    @outline
    def stage(
        tile: Floats, address: int, at: int, row_step: int, step: int, height: int, width: int
    ) -> None:
        """Load a tile as float32. A row's last vector may overrun into the next row."""
        for y in range(height):
            first, row = pointer_to(storage, address) + (at + y * row_step), tile + y * width
            if step == 1:
                for x in range(0, width, LANES):
                    store(row + x, widen(load_part(first + x, LANES, width - x)))
            elif step == 0:
                for x in range(0, width, LANES):
                    store(row + x, widen(splat(first[0], LANES)))
            else:
                for x in range(0, width, LANES):
                    store(row + x, widen(load_every(first + x * step, step, LANES, width - x)))

    return stage


def chained(isa: str, src_dtype: DType, dst_dtype: DType) -> Callable[..., None]:
    stage = _stager(isa, src_dtype)
    stage_wide = _stager(isa, FLOAT32) if src_dtype.itemsize == 2 else stage
    dst_storage, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        tiles, top = pointer_to(np.float32, at + OFFSET_WORDS), 0
        while top < height:
            lines = min(TILE // width, height - top)
            for view in range(1, a.views):
                row_step = a.row_steps[view]
                # An operand that is broadcast over rows is staged only once. The first source's
                # tile is overwritten by the ops, so it is always staged again.
                if view == 1 or row_step or top == 0:
                    tile, first = tiles + (view - 1) * TILE_PITCH, at[view] + top * row_step
                    step = a.column_steps[view]
                    if a.dtypes[view] == FLOAT32_CODE:
                        stage_wide(tile, arrays[view], first, row_step, step, lines, width)
                    else:
                        stage(tile, arrays[view], first, row_step, step, lines, width)
            for i in range(a.ops):
                if a.operand_views[i]:
                    _apply_op(
                        a.functions[i],
                        tiles,
                        tiles + (a.operand_views[i] - 1) * TILE_PITCH,
                        1,
                        lines * width,
                    )
                else:
                    _apply_op(a.functions[i], tiles, a.values + i * LANES, 0, lines * width)
            row_step = a.row_steps[0]
            dst = pointer_to(dst_storage, arrays[0]) + (at[0] + top * row_step)
            runs, length = (1, lines * width) if row_step == width else (lines, width)
            for y in range(runs):
                for x in range(0, length, LANES):
                    values = load(tiles + (y * width + x), LANES)
                    store_part(dst + (y * row_step + x), narrow(values), length - x)
            top += lines

    return in_blocks(block)


@outline
def _apply_op(function: int, tile: Floats, second: Floats, step: int, size: int) -> None:
    """Apply one op to a tile in place. `step` is 1 if `second` is a tile, or 0 for a vector."""
    _apply(function, tile, second, step, (size + LANES - 1) // LANES)


def transposed(isa: str, src_dtype: DType, dst_dtype: DType) -> Callable[..., None]:
    storage, widen = src_dtype.storage, widening(isa, src_dtype)
    dst_storage, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)

    @rowwise
    def read(i: int, first: Any, step: int, columns: int, count: int) -> Vector:
        return widen(load_part(first + min(i, columns - 1) * step, SQUARE, count))

    @rowwise
    def write(
        line: Vector, i: int, first: Any, step: int, lines: int, count: int, writable: int
    ) -> None:
        if i < lines:
            store_part(first + i * step, narrow(line), max(count, writable - i * step))

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        src, dst = (
            pointer_to(storage, arrays[1]) + at[1],
            pointer_to(dst_storage, arrays[0]) + at[0],
        )
        column_step, row_step = a.column_steps[1], a.row_steps[0]
        for y in range(0, height, SQUARE):
            # Partial stores are slow, so a short row overruns into rows that are written later.
            writable = (height - y) * width if width == row_step and width < SQUARE else 0
            for x in range(0, width, SQUARE):
                square = read(
                    rows(SQUARE), src + (x * column_step + y), column_step, width - x, height - y
                )
                first = dst + (y * row_step + x)
                write(
                    transpose(square),
                    rows(SQUARE),
                    first,
                    row_step,
                    height - y,
                    width - x,
                    writable,
                )

    return in_blocks(block)


def in_blocks(block: Any) -> Callable[..., None]:
    """Return a task function that calls `block` for each matrix, with each view's offset."""

    def run_task(buffers: Longs, a: Arguments, task: int, thread: int) -> None:
        at = pointer_to(np.int64, buffers[0]) + thread * WORDS_PER_THREAD
        task, left = divmod(task, (a.columns + a.block_columns - 1) // a.block_columns)
        first, top = divmod(task, (a.rows + a.block_rows - 1) // a.block_rows)
        first, top, left = first * a.block_matrices, top * a.block_rows, left * a.block_columns
        height, width = min(a.block_rows, a.rows - top), min(a.block_columns, a.columns - left)
        for matrix in range(first, min(first + a.block_matrices, a.matrices)):
            for view in range(a.views):
                at[view] = a.starts[view] + top * a.row_steps[view] + left * a.column_steps[view]
            rest = matrix
            for axis in range(a.axes - 1, -1, -1):
                rest, index = divmod(rest, a.sizes[axis])
                for view in range(a.views):
                    at[view] += index * a.steps[axis * a.views + view]
            block(buffers + 1, a, at, height, width)

    return run_task
