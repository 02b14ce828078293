"""This CPU kernel compacts an array.

Tiling: one task scans it all. It passes over a chunk that has no item, and takes the others without
a branch: every element is written, and only an item advances the position.

Contract: ../compact.py defines the arguments. The kernel writes all of `dst`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.jit import pointer_to
from opkernels._kernels.indexing.compact import Sizes

CHUNK = 128


class Buffers(NamedTuple):
    dst: Longs
    src: Bytes


def compact(itemsize: int) -> Callable[..., None]:
    word = np.dtype(f"i{itemsize}").type

    def run_task(io: Buffers, s: Sizes, task: int, thread: int) -> None:
        src, count = pointer_to(word, io.src), 0
        for first in range(0, s.elements, CHUNK):
            end, differences = min(first + CHUNK, s.elements), word(0)
            for i in range(first, end):
                differences = word(differences | (src[i] ^ s.absent))
            if differences & s.mask:
                for i in range(first, end):
                    io.dst[count] = src[i] if s.values else i
                    count += (src[i] & s.mask) != s.absent
        for i in range(count, s.elements):
            io.dst[i] = 0
        io.dst[s.elements] = count

    return run_task
