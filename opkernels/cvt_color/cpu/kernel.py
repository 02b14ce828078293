"""Convert colours on the CPU, with a reader, a colour matrix and a writer fused into one loop.

Tiling: a line is the one or two rows that share their chroma. A task converts several lines, and a
step converts one register of pixels from each row of a line. A row's last step is shifted back to
end at the row's end, so only narrow or odd-width rows need partial vectors. Memory-bound modes
(channel shuffles and float32) use non-temporal stores when the frames would not fit in the cache.

Contract: `frames` holds the packed source frame, then the packed result frame. Nothing outside
their rows is read or written. The two frames must not overlap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.shuffles import interleave, mover, split
from opkernels._backends.cpu.simd import (
    PIECE,
    can_stream,
    end_streaming,
    prefetch,
    store_all,
    stream_all,
)
from opkernels._backends.cpu.target import LANES
from opkernels._kernels.pixels.cpu import pixel_io
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.matrix import transformer
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.matrix import Matrix
from opkernels.cvt_color.cpu.launcher import Arguments

PREFETCH_BYTES = 512  # the prefetch distance, in bytes


def converter(
    src: Format, dst: Format, dtype: str, matrix: Matrix, isa: str
) -> Callable[..., None]:
    sample, size = np.dtype(dtype).type, np.dtype(dtype).itemsize
    lanes, src_samples, dst_samples = 4 * LANES[isa] // size, src.row_samples, dst.row_samples
    rows, whole_pairs = max(src.rows, dst.rows), int(src.subsampled or dst.subsampled)
    find_src, find_dst = (pixel_io.row_finder(fmt, sample) for fmt in (src, dst))
    read, write = pixel_io.reader(src, lanes), pixel_io.writer(dst)
    transform, shares_chroma = transformer(matrix, src, dst, isa), src.rows == 2
    shuffles = not whole_pairs and all(row.is_copy for row in matrix.rows)
    memory_bound = shuffles or dtype == "float32"
    fast_row = (
        _shuffle_row(matrix, src, size)
        if shuffles
        else _float_row(read, transform, src, dst, lanes)
    )

    @inline
    def step(upper: Any, lower: Any, upper_out: Any, lower_out: Any, x: int, count: int) -> None:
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
        image, y = divmod(task * a.task_lines, a.lines)
        y = (y - 1) * rows
        for _ in range(min(a.task_lines, a.all_lines - task * a.task_lines)):
            image, y = (image, y + rows) if y + rows < a.height else (image + 1, 0)
            below = min(y + 1, a.height - 1)  # An unpaired last row is converted twice.
            upper, lower = find_src(frames, image, y), find_src(frames, image, below)
            upper_out, lower_out = find_dst(out_frame, image, y), find_dst(out_frame, image, below)
            done = 0
            if memory_bound:
                done = fast_row(
                    upper, upper_out[0], width, a.non_temporal and can_stream(upper_out[0])
                )
                if done == width:
                    continue
            for x in range(done, last, lanes):
                for r in range(rows):
                    row, out = (lower, lower_out) if r else (upper, upper_out)
                    _prefetch_ahead(row[0] + x * src_samples, lanes * src_samples * size)
                    _prefetch_ahead(out[0] + x * dst_samples, lanes * dst_samples * size)
                step(upper, lower, upper_out, lower_out, x, lanes)
            step(upper, lower, upper_out, lower_out, last, width - last)
        if a.non_temporal:
            end_streaming()

    return run_task


@inline
def _prefetch_ahead(start: Any, size: int) -> None:
    for at in range(0, size, 64):
        prefetch(pointer_to(np.uint8, start) + (at + PREFETCH_BYTES))


def _fast_row(convert: Any, lanes: int, src_samples: int, dst_samples: int, size: int) -> Any:
    @inline
    def fast_row(row: Any, out: Any, width: int, non_temporal: bool) -> int:
        """Convert a row's whole vectors, and return the number of pixels converted."""
        whole = width - width % lanes
        if non_temporal and whole:
            converted = convert(row, 0)
            for x in range(0, whole, lanes):
                _prefetch_ahead(row[0] + x * src_samples, lanes * src_samples * size)
                # Load before storing, or 4K aliasing would make the load wait for the store.
                following = convert(row, min(x + lanes, whole - lanes))
                stream_all(out + x * dst_samples, converted)
                converted = following
        else:
            for x in range(0, whole - lanes, 2 * lanes):
                if size > 1:  # Small uint8 frames are already in L2, and need no prefetch.
                    _prefetch_ahead(row[0] + x * src_samples, 2 * lanes * src_samples * size)
                    _prefetch_ahead(out + x * dst_samples, 2 * lanes * dst_samples * size)
                store_all(out + x * dst_samples, convert(row, x) + convert(row, x + lanes))
            if whole % (2 * lanes):
                store_all(out + (whole - lanes) * dst_samples, convert(row, whole - lanes))
        return whole

    return fast_row


def _shuffle_row(matrix: Matrix, src: Format, size: int) -> Any:
    """Return a row converter for modes that only reorder, add or drop channels.

    A single shuffle replaces the reader, the matrix and the writer.
    """
    lanes, step = 2 * PIECE // size, src.row_samples
    order = [
        i * step + r.weights.index(1) if any(r.weights) else None
        for i in range(lanes)
        for r in matrix.rows
    ]
    move = mover(order, lanes * step, matrix.rows[-1].offset)

    @inline
    def convert(row: Any, x: int) -> Any:
        return move(row[0] + x * step)

    return _fast_row(convert, lanes, step, len(matrix.rows), size)


def _float_row(read: Any, transform: Any, src: Format, dst: Format, lanes: int) -> Any:
    @inline
    def convert(row: Any, x: int) -> Any:
        return split(interleave(transform(read(row, x, lanes))), lanes)

    return _fast_row(convert, lanes, src.row_samples, dst.row_samples, 4)
