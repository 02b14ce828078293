"""Colour conversion on the CPU: a reader, a matrix and a writer, compiled into one loop.

Tiling: a task takes some lines, and a step takes one register of pixels from each row of a line.
A row's last step moves back to end with the row, so only narrow or odd rows need partial vectors.
Modes that only memory limits write past the cache when the frames would not fit in it.

Contract: `frames` holds the words of the source, then of the result. Nothing outside their rows
is read or written. They may not overlap.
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

AHEAD = 512  # bytes


def converter(
    src: Format, dst: Format, dtype: str, matrix: Matrix, isa: str
) -> Callable[..., None]:
    sample, size = np.dtype(dtype).type, np.dtype(dtype).itemsize
    lanes, src_samples, dst_samples = 4 * LANES[isa] // size, src.row_samples, dst.row_samples
    rows, whole_pairs = max(src.rows, dst.rows), int(src.subsampled or dst.subsampled)
    find_src, find_dst = (pixel_io.row_finder(fmt, sample) for fmt in (src, dst))
    read, write = pixel_io.reader(src, lanes), pixel_io.writer(dst)
    transform, shares_chroma = transformer(matrix, src, dst, isa), src.rows == 2
    moves = not whole_pairs and all(row.is_move for row in matrix.rows)
    light = moves or dtype == "float32"
    light_row = (
        _moving_row(matrix, src, size) if moves else _float_row(read, transform, src, dst, lanes)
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
            below = min(y + 1, a.height - 1)  # an odd last row is done twice
            upper, lower = find_src(frames, image, y), find_src(frames, image, below)
            upper_out, lower_out = find_dst(out_frame, image, y), find_dst(out_frame, image, below)
            done = 0
            if light:
                done = light_row(upper, upper_out[0], width, a.streams and can_stream(upper_out[0]))
                if done == width:
                    continue
            for x in range(done, last, lanes):
                for r in range(rows):
                    row, out = (lower, lower_out) if r else (upper, upper_out)
                    _fetch_ahead(row[0] + x * src_samples, lanes * src_samples * size)
                    _fetch_ahead(out[0] + x * dst_samples, lanes * dst_samples * size)
                step(upper, lower, upper_out, lower_out, x, lanes)
            step(upper, lower, upper_out, lower_out, last, width - last)
        if a.streams:
            end_streaming()

    return run_task


@inline
def _fetch_ahead(start: Any, size: int) -> None:
    for at in range(0, size, 64):
        prefetch(pointer_to(np.uint8, start) + (at + AHEAD))


def _light_row(convert: Any, lanes: int, src_samples: int, dst_samples: int, size: int) -> Any:
    @inline
    def light_row(row: Any, out: Any, width: int, streams: bool) -> int:
        """Convert a row's whole vectors, and say how many pixels those are."""
        whole = width - width % lanes
        if streams and whole:
            converted = convert(row, 0)
            for x in range(0, whole, lanes):
                _fetch_ahead(row[0] + x * src_samples, lanes * src_samples * size)
                # Read first: a load would wait for a store at the same place in another page.
                following = convert(row, min(x + lanes, whole - lanes))
                stream_all(out + x * dst_samples, converted)
                converted = following
        else:
            for x in range(0, whole - lanes, 2 * lanes):
                if size > 1:  # small frames of bytes are in L2 already
                    _fetch_ahead(row[0] + x * src_samples, 2 * lanes * src_samples * size)
                    _fetch_ahead(out + x * dst_samples, 2 * lanes * dst_samples * size)
                store_all(out + x * dst_samples, convert(row, x) + convert(row, x + lanes))
            if whole % (2 * lanes):
                store_all(out + (whole - lanes) * dst_samples, convert(row, whole - lanes))
        return whole

    return light_row


def _moving_row(matrix: Matrix, src: Format, size: int) -> Any:
    """Where channels only move, one shuffle stands for the reader, the matrix and the writer."""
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

    return _light_row(convert, lanes, step, len(matrix.rows), size)


def _float_row(read: Any, transform: Any, src: Format, dst: Format, lanes: int) -> Any:
    @inline
    def convert(row: Any, x: int) -> Any:
        return split(interleave(transform(read(row, x, lanes))), lanes)

    return _light_row(convert, lanes, src.row_samples, dst.row_samples, 4)
