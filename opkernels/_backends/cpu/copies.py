"""This module launches copy_kernel.py, since one core cannot keep a GPU's bus busy."""

import functools
from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.threads import Parallel, get_num_threads
from opkernels._core.integers import ceil_div

PIECE, LINE = 1 << 16, 64
# Waking a thread takes as long as copying so many bytes, and more threads would add no bandwidth.
THREAD_BYTES, MAX_THREADS = 1 << 18, 12


class Sizes(NamedTuple):
    total: int
    streamed: int  # So many of the first bytes bypass the cache.


def copy_bytes(dst: np.ndarray, src: np.ndarray, streams: bool = False) -> None:
    """Copy a contiguous array to the start of another, on several threads.

    With `streams`, `dst` must start on a cache line, and is not left in the cache.
    """
    _copier(src.nbytes, streams, get_num_threads()).bind(dst, src)()


@functools.lru_cache(64)
def _copier(size: int, streams: bool, threads: int) -> Parallel:
    kernel = compiler.function_now(f"{__package__}.copy_kernel:copier")
    sizes, wanted = Sizes(size, size // LINE * LINE * streams), ceil_div(size, THREAD_BYTES)
    return Parallel(kernel, sizes, ceil_div(size, PIECE), min(threads, wanted, MAX_THREADS))
