"""Strided moves on the CPU.

Tiling: `chained` takes a vector of columns at a time through the chain, which it interprets, so one
build serves every chain. `transposed` copies squares of rows by columns.

Contract: arguments as in cpu_abi.py. The buffers are the workspace and then the array of each walk.
Reads and writes only the move's elements.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels.runtime.cpu import functions as f
from opkernels.runtime.cpu.abi import Longs
from opkernels.runtime.cpu.elements import CARRIERS, narrowing, widening
from opkernels.runtime.cpu.jit import inline, outline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.shuffles import transpose
from opkernels.runtime.cpu.simd import (
    Vector,
    at_least,
    at_most,
    load_every,
    load_part,
    scale_negative,
    splat,
    store_part,
)
from opkernels.strided.cpu_abi import LANES, SHARE, SQUARE, Arguments
from opkernels.strided.problem import FUNCTIONS

(
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, PRELU, FILL,
    SIGMOID, TANH, SILU, HARD_SWISH, EXP, SQRT, ABS, RECIPROCAL,
) = range(len(FUNCTIONS))  # fmt: skip


def chained(isa: str, src_dtype: str, dst_dtype: str) -> Callable[..., None]:
    carrier, widen = CARRIERS[src_dtype], widening(isa, src_dtype)
    dst_carrier, narrow = CARRIERS[dst_dtype], narrowing(isa, dst_dtype)

    @inline
    def read(
        arrays: Longs, a: Arguments, at: Longs, walk: int, row: int, x: int, count: int
    ) -> Vector:
        step = a.column_steps[walk]
        first = pointer_to(carrier, arrays[walk]) + (at[walk] + row * a.row_steps[walk] + x * step)
        if step == 1:
            return widen(load_part(first, LANES, count))
        return widen(load_every(first, step, LANES, count) if step else splat(first[0], LANES))

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        for row in range(height):
            dst = pointer_to(dst_carrier, arrays[0]) + (at[0] + row * a.row_steps[0])
            for x in range(0, width, LANES):
                values = read(arrays, a, at, 1, row, x, width - x)
                for i in range(a.links):
                    if a.taken[i]:
                        other = read(arrays, a, at, a.taken[i], row, x, width - x)
                    else:
                        other = splat(a.values[i], LANES)
                    values = _apply(a.functions[i], values, other)
                store_part(dst + x, narrow(values), width - x)

    return _in_blocks(block)


@inline
def _apply(function: int, x: Vector, y: Vector) -> Vector:
    if function == MULTIPLY:
        return x * y
    if function == ADD:
        return x + y
    if function == MAXIMUM:
        return f.maximum(x, y)
    if function == PRELU:
        return scale_negative(x, y)
    if function == MINIMUM:
        return f.minimum(x, y)
    if function == SUBTRACT:
        return x - y
    if function == DIVIDE:
        return f.divide(x, y)
    return y if function == FILL else _unary(function, x)


@outline
def _unary(function: int, x: Vector) -> Vector:
    if function == TANH:
        return f.tanh(x)
    if function == HARD_SWISH:
        return x * at_most(at_least(x + 3, 0), 6) * (1 / 6)
    if function == SQRT:
        return f.sqrt(x)
    if function == ABS:
        return f.absolute(x)
    if function == RECIPROCAL:
        return f.divide(f.like(x, 1), x)
    power = f.exp(x if function == EXP else x * -1)
    return (
        power if function == EXP else f.divide(x if function == SILU else f.like(x, 1), power + 1)
    )


def transposed(isa: str, src_dtype: str, dst_dtype: str) -> Callable[..., None]:
    carrier, widen = CARRIERS[src_dtype], widening(isa, src_dtype)
    dst_carrier, narrow = CARRIERS[dst_dtype], narrowing(isa, dst_dtype)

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
            for walk in range(a.walks):
                at[walk] = a.starts[walk] + top * a.row_steps[walk] + left * a.column_steps[walk]
            rest = sheet
            for axis in range(a.axes - 1, -1, -1):
                rest, index = divmod(rest, a.sizes[axis])
                for walk in range(a.walks):
                    at[walk] += index * a.steps[axis * a.walks + walk]
            block(buffers + 1, a, at, height, width)

    return run_task
