"""Colour conversion on the CPU: a reader, a matrix and a writer, compiled into one loop.

Tiling: a task takes some lines, and a step takes one register of pixels from each row of a line.
A row's last step moves back to end with the row, so only narrow or odd rows need partial vectors.

Contract: `frames` holds the words of the source, then of the result. Nothing outside their rows
is read or written. They may not overlap.
"""

from collections.abc import Callable

import numpy as np

from opkernels.cvt_color.cpu import Arguments
from opkernels.image import cpu_pixels
from opkernels.image.cpu_frame import FRAME_WORDS
from opkernels.image.cpu_matrix import transformer
from opkernels.image.formats import Format
from opkernels.image.matrix import Matrix
from opkernels.runtime.cpu.abi import Longs
from opkernels.runtime.cpu.jit import inline
from opkernels.runtime.cpu.target import LANES


def converter(src: Format, dst: Format, dtype: str, matrix: Matrix, isa: str) -> Callable[..., None]:
    sample = np.dtype(dtype).type
    lanes = 4 * LANES[isa] // np.dtype(dtype).itemsize
    rows, whole_pairs = max(src.rows, dst.rows), int(src.subsampled or dst.subsampled)
    find_src, find_dst = (cpu_pixels.row_finder(fmt, sample) for fmt in (src, dst))
    read, write = cpu_pixels.reader(src, lanes), cpu_pixels.writer(dst)
    transform, shares_chroma = transformer(matrix, src, dst, isa), src.rows == 2

    @inline
    def step(upper: tuple, lower: tuple, upper_out: tuple, lower_out: tuple, x: int, count: int) -> None:
        top = read(upper, x, count)
        if rows == 2:
            bottom = read((lower[0], upper[1], upper[2]) if shares_chroma else lower, x, count)
            write(upper_out, x, count, transform(top), True)
            write(lower_out, x, count, transform(bottom), False)
        else:
            write(upper_out, x, count, transform(top), True)

    def run_task(frames: Longs, a: Arguments, task: int, thread: int) -> None:
        out_frame, width = frames + FRAME_WORDS, a.width
        last = max(width - lanes + (width & whole_pairs), 0)
        for line in range(task * a.task_lines, min((task + 1) * a.task_lines, a.all_lines)):
            image, y = line // a.lines, line % a.lines * rows
            below = min(y + 1, a.height - 1)  # an odd last row is done twice
            upper, lower = find_src(frames, image, y), find_src(frames, image, below)
            upper_out, lower_out = find_dst(out_frame, image, y), find_dst(out_frame, image, below)
            for x in range(0, last, lanes):
                step(upper, lower, upper_out, lower_out, x, lanes)
            step(upper, lower, upper_out, lower_out, last, width - last)

    return run_task
