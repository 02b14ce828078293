"""This CPU kernel gathers rows.

Tiling: a task copies one piece of each of `block` rows. It unravels a row's number once for each
stretch of the last axis.

Contract: ../gather.py defines the arguments. The kernel reads `src` only where an index is in
range, and writes all of `dst`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._kernels.indexing.gather import CpuArguments


class Buffers(NamedTuple):
    dst: Bytes
    src: Bytes
    indices: Bytes


@inline
def _located(a: CpuArguments, indices: Any, row: int) -> int:
    for part in range(a.sizes.depth):
        size, index = a.indexed[2 * part], np.int64(indices[part])
        if index < -size or index >= size:
            return -1
        row += (index + size if index < 0 else index) * a.indexed[2 * part + 1]
    return row


def gather(itemsize: int, index_size: int) -> Callable[..., None]:
    word, index_type = (np.dtype(f"i{size}").type for size in (itemsize, index_size))

    def run_task(io: Buffers, a: CpuArguments, task: int, thread: int) -> None:
        s, last = a.sizes, a.axes + 3 * (a.sizes.rank - 1)
        dst, src = pointer_to(word, io.dst), pointer_to(word, io.src)
        row, column = task // s.pieces * a.block, task % s.pieces * s.piece
        end, width = min(row + a.block, s.rows), min(s.piece, s.run - column)
        while row < end:
            rest, start, at = row, 0, 0
            for i in range(s.rank - 1, -1, -1):
                place, rest = rest % a.axes[3 * i], rest // a.axes[3 * i]
                start, at = start + place * a.axes[3 * i + 1], at + place * a.axes[3 * i + 2]
            count, row_step, index_step = min(end - row, last[0] - row % last[0]), last[1], last[2]
            indices = pointer_to(index_type, io.indices) + at
            if s.run == s.depth == 1:  # This is the commonest case, and gets a tight loop.
                size, step = a.indexed[0], a.indexed[1]
                for i in range(count):
                    index = np.int64(indices[i * index_step])
                    index += size if index < 0 else 0
                    found = start + i * row_step + index * step
                    if 0 <= index < size:
                        dst[row + i] = found if s.locates else src[found]
                    else:
                        dst[row + i] = s.fill
                row += count
                continue
            for i in range(count):
                found = _located(a, indices + i * index_step, start + i * row_step)
                to = dst + ((row + i) * s.run + column)
                if found < 0:
                    for j in range(width):
                        to[j] = s.fill
                elif s.run == 1:
                    to[0] = found if s.locates else src[found]
                else:
                    for j in range(width):
                        to[j] = src[found * s.run + column + j]
            row += count

    return run_task
