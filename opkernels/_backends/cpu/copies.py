"""This module launches copy_kernel.py, since one core cannot keep a GPU's bus busy."""

from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel, get_num_threads
from opkernels._core.integers import ceil_div

PIECE, LINE = 1 << 16, 64


class Sizes(NamedTuple):
    total: int
    streamed: int  # So many of the first bytes bypass the cache.


def copy_bytes(dst: np.ndarray, src: np.ndarray, streams: bool = False) -> None:
    """Copy a contiguous array to the start of another, on every thread.

    With `streams`, `dst` must start on a cache line, and is not left in the cache.
    """
    kernel = compiler.function_now(f"{__package__}.copy_kernel:copier")
    pieces = ceil_div(src.nbytes, PIECE)
    Parallel(
        kernel, Sizes(src.nbytes, src.nbytes // LINE * LINE * streams), pieces, get_num_threads()
    ).bind(dst, src)()
