"""Resize by nearest neighbours on the CPU, which needs only copies.

Tiling: a task writes ROWS rows of one result. A pixel is copied in vectors of `lanes` samples, and
the next pixel overwrites the excess. A row that repeats the row above is copied from that row.

Contract: `words` holds the packed source frame, then the result's address. Nothing outside the rows
of the source and the result is touched.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import load, load_part, prefetch, store, store_part
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.rows import row_finder
from opkernels._kernels.resample.cpu.nearest import ROWS, Arguments

UNROLL = 8


def nearest(dtype: str, lanes: int, one_vector: bool) -> Callable[..., None]:
    sample, line = np.dtype(dtype).type, 64 // np.dtype(dtype).itemsize
    find_row = row_finder(sample)

    @inline
    def pick(a: Arguments, dst: Any, src: Any, ahead: Any) -> None:
        """Gather one result row from `src`, and prefetch the same offsets from the row `ahead`."""
        for x in range(0, a.safe_columns - UNROLL + 1, UNROLL):
            prefetch(ahead + a.starts[x])
            for u in range(UNROLL):
                for i in range(0, 1 if one_vector else a.depth, lanes):
                    store(dst + ((x + u) * a.depth + i), load(src + (a.starts[x + u] + i), lanes))
        for x in range(a.safe_columns - a.safe_columns % UNROLL, a.out_width):
            for i in range(a.depth):
                dst[x * a.depth + i] = src[a.starts[x] + i]

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * ROWS
        length = a.out_width * a.depth
        for y in range(top, min(top + ROWS, a.out_height)):
            dst = pointer_to(sample, words[FRAME_WORDS]) + (image * a.out_height + y) * length
            if y > top and a.rows[y] == a.rows[y - 1]:
                for i in range(0, length, line):
                    store_part(dst + i, load_part(dst + (i - length), line, length - i), length - i)
            else:
                ahead = find_row(words, 0, image, a.rows[min(y + 1, a.out_height - 1)])
                pick(a, dst, find_row(words, 0, image, a.rows[y]), ahead)

    return run_task
