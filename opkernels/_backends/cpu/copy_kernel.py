"""This CPU kernel copies bytes.

Tiling: a task copies one piece.

Contract: the arrays do not overlap.
"""

from collections.abc import Callable
from typing import NamedTuple

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.copies import PIECE, Sizes


class Buffers(NamedTuple):
    dst: Bytes
    src: Bytes


def copier() -> Callable[..., None]:
    def run_task(io: Buffers, sizes: Sizes, task: int, thread: int) -> None:
        for i in range(task * PIECE, min((task + 1) * PIECE, sizes.total)):
            io.dst[i] = io.src[i]

    return run_task
