"""This CPU kernel copies bytes.

Tiling: a task copies one piece.

Contract: the arrays do not overlap.
"""

from collections.abc import Callable
from typing import NamedTuple

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.copies import LINE, PIECE, Sizes
from opkernels._backends.cpu.simd import end_streaming, load, prefetch, stream_line

PREFETCH_BYTES = 4096


class Buffers(NamedTuple):
    dst: Bytes
    src: Bytes


def copier() -> Callable[..., None]:
    def run_task(io: Buffers, sizes: Sizes, task: int, thread: int) -> None:
        start, end = task * PIECE, min((task + 1) * PIECE, sizes.total)
        middle = max(min(sizes.streamed, end), start)
        for i in range(start, middle, LINE):
            prefetch(io.src + (i + PREFETCH_BYTES))
            stream_line(io.dst + i, load(io.src + i, LINE))
        end_streaming()
        for i in range(middle, end):
            io.dst[i] = io.src[i]

    return run_task
