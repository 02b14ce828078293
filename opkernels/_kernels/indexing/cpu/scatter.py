"""These CPU kernels scatter.

Tiling: a task copies a chunk of the data, finds the first of its rows among the sorted rows by
bisection, and applies the updates from there on. Floats are combined in float32 vectors.

Contract: ../scatter.py defines the arguments. A task writes all of its chunk, and nothing else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.lanes import divide, like
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.simd import load_part, store_part
from opkernels._core import scalars
from opkernels._core.dtypes import DType
from opkernels._kernels.indexing.scatter import REDUCTIONS, Sizes

LANES = 8
NONE, ADD, MEAN, MUL, MAX, MIN = range(len(REDUCTIONS))
maximum, minimum = lanewise(scalars.maximum), lanewise(scalars.minimum)


class Buffers(NamedTuple):
    dst: Bytes
    src: Bytes
    rows: Longs
    order: Longs
    updates: Bytes


@inline
def _terms(s: Sizes, order: Longs, count: int) -> int:
    terms = 1
    for i in range(count):
        terms += 0 <= order[i] < s.updates
    return terms


def of_floats(isa: str, dtype: DType) -> Callable[..., None]:
    widen, narrow = widening(isa, dtype), narrowing(isa, dtype)

    @inline
    def update(s: Sizes, dst: Any, updates: Any, width: int, order: Longs, count: int) -> None:
        for column in range(0, width, LANES):
            x = widen(load_part(dst + column, LANES, width - column))
            for i in range(count):
                if 0 <= order[i] < s.updates:
                    y = widen(
                        load_part(updates + (order[i] * s.run + column), LANES, width - column)
                    )
                    if s.reduction <= MUL:
                        x = x * y if s.reduction == MUL else x + y
                    else:
                        x = maximum(x, y) if s.reduction == MAX else minimum(x, y)
            if s.reduction == MEAN:
                x = divide(x, like(x, _terms(s, order, count)))
            store_part(dst + column, narrow(x), width - column)

    return _in_chunks(dtype.storage, update)


def of_integers(code: str) -> Callable[..., None]:
    word = np.dtype(code).type

    @inline
    def update(s: Sizes, dst: Any, updates: Any, width: int, order: Longs, count: int) -> None:
        for i in range(count):
            if 0 <= order[i] < s.updates:
                given = updates + order[i] * s.run
                for j in range(width):
                    x, y = dst[j], given[j]
                    if s.reduction == NONE:
                        dst[j] = y
                    elif s.reduction <= MUL:
                        dst[j] = x * y if s.reduction == MUL else x + y
                    else:
                        dst[j] = max(x, y) if s.reduction == MAX else min(x, y)
        if s.reduction == MEAN:
            terms = word(_terms(s, order, count))
            for j in range(width):
                dst[j] //= terms

    return _in_chunks(word, update)


def _in_chunks(storage: Any, update: Any) -> Callable[..., None]:
    def run_task(io: Buffers, s: Sizes, task: int, thread: int) -> None:
        dst, src = pointer_to(storage, io.dst), pointer_to(storage, io.src)
        first, end = task * s.chunk, min((task + 1) * s.chunk, s.elements)
        for i in range(first, end):
            dst[i] = src[i]
        first_row, last_row, low, high = first // s.run, (end - 1) // s.run, 0, s.updates
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if io.rows[middle] < first_row else (low, middle)
        while low < s.updates and first_row <= io.rows[low] <= last_row:
            row, high = io.rows[low], low + 1
            while high < s.updates and io.rows[high] == row:
                high += 1
            start, stop = max(row * s.run, first), min((row + 1) * s.run, end)
            updates = pointer_to(storage, io.updates) + (start - row * s.run)
            update(s, dst + start, updates, stop - start, io.order + low, high - low)
            low = high

    return run_task
