"""Resample on the CPU: read, convert colour, filter vertically, then horizontally, and normalise.

Tiling: a task computes some rows of one result, one strip of columns at a time, in blocks of ROWS
rows. A block streams from left to right through the L1 cache. A chunk of source columns is filtered
vertically, in vectors along the rows, and transposed into a sliding window. Each SIMD lane then
holds one row, so the horizontal filter is vectorised too and needs no gathers. Groups of results
are transposed back and written, unless the result is rotated and needs them as they are. If
a strip needs few of the source's columns, it is sparse, and those columns are first compacted into
the workspace.

Contract: `words` holds the packed source frame, then the addresses of the result, the workspace and
the table of views. The last may be null. Nothing outside the source's rows is read.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.shuffles import interleave, load_transposed
from opkernels._backends.cpu.simd import (
    PIECE,
    ZERO,
    Vector,
    at_least,
    at_most,
    fma,
    load,
    load_rows,
    prefetch,
    splat,
    store,
    store_part,
    store_rows,
)
from opkernels._backends.cpu.target import LANES
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.rows import prefetch_ahead
from opkernels._kernels.resample.cpu.launcher import ROWS, Arguments, Build
from opkernels._kernels.resample.cpu.rows import Taps, add_tap, down_filter, row_lister
from opkernels._kernels.resample.cpu.taps import Strip, strip_planner, tap_finder
from opkernels._kernels.resample.view import VIEW_WORDS


def resampler(build: Build) -> Callable[..., None]:
    planes, find_taps = build.planes, tap_finder(build.filter)
    storage = build.result.storage
    plan_strip, list_rows = strip_planner(build, find_taps), row_lister(build, find_taps)
    filter_block = _block_filter(build, storage)

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        dst = pointer_to(storage, words[FRAME_WORDS])
        dst = dst + image * planes * a.depth * a.out_height * a.out_width
        space = pointer_to(np.float32, words[FRAME_WORDS + 1]) + thread * a.share
        views = pointer_to(np.int64, words[FRAME_WORDS + 2])
        down, source = (views + image * 2 * VIEW_WORDS, 0) if views else (a.common_view, image)

        left = 0
        while left < a.out_width:
            strip = plan_strip(a, down + VIEW_WORDS, left, space)
            left += strip.columns
            for block in range(top, min(top + a.task_rows, a.out_height), ROWS):
                taps = list_rows(words, a, strip, down, source, block, space)
                filter_block(a, strip, taps, space, dst, block)

    return run_task


def _block_filter(build: Build, storage: type) -> Any:
    plain, planes, samples = build.plain, build.planes, build.samples
    slide, write = _slider(build), (_column_writer if build.transposed else _writer)(build, storage)
    together, most_taps = planes * samples, build.filter.most_taps or 1 << 30
    overshoots = build.read.dtype != "float32" and build.filter.method == "cubic"
    white, channels_first = (
        np.iinfo(build.read.dtype).max if overshoots else 0,
        build.channels_first,
    )

    narrow = narrowing(build.isa, build.result, in_range=plain and not overshoots)

    @rowwise
    def zeros(channel: int) -> Vector:
        return splat(ZERO, ROWS)

    @rowwise
    def level(channel: int, levels: Floats) -> Vector:
        return splat(levels[channel], ROWS)

    @rowwise
    def finish(total: Vector, filled: Vector, gain: Vector, offset: Vector, fill: Vector) -> Vector:
        if not plain:
            if overshoots:
                total = at_most(at_least(total, 0), white)
            total = fma(fma(filled, fill, total), gain, offset)
        return narrow(total)

    @outline
    def filter_block(
        a: Arguments, strip: Strip, taps: Taps, space: Floats, dst: Any, top: int
    ) -> None:
        """Filter one block of a strip horizontally, and write it a group of columns at a time.

        A group's results are stored in the order of a row of `dst`, with one row in each lane.
        """
        depth, results = a.depth if plain else 1, pointer_to(storage, space + a.results_start)
        pixel_step, channel_step = (1, a.group) if channels_first else (planes * depth, 1)
        window, weights, plane_stride = (
            space + a.window_start,
            strip.weights,
            1 if plain else a.window,
        )
        gains, offsets = level(rows(together), a.levels), level(rows(together), a.levels + 4)
        fills = level(rows(together), a.levels + 8)
        for row in range(ROWS):  # The window is still unused, so it serves as scratch space.
            lane = (taps.first_lane + row * taps.lane_step) % ROWS
            window[lane] = 1.0 if taps.bounds[row] == taps.bounds[row + 1] else 0.0
        filled_rows, start, end, left = load(window, ROWS), 0, 0, 0
        while left < strip.columns:
            columns = min(a.group, strip.columns - left)
            for x in range(columns):
                first, count = strip.taps[2 * (left + x)] * depth, strip.taps[2 * (left + x) + 1]
                if first + count * depth > end:
                    start, end = slide(a, strip, taps, space, start, end, first, count * depth)
                filled = filled_rows if count else splat(np.float32(1), ROWS)
                d, place = 0, columns - 1 - x if a.flip_x else x
                while True:
                    column, acc = window + (first - start + d) * ROWS, zeros(rows(together))
                    for tap in range(min(count, most_taps)):
                        values = load_rows(
                            column + tap * depth * ROWS, plane_stride * ROWS, together, ROWS
                        )
                        acc = add_tap(values, weights[tap], acc)
                    finished = finish(acc, filled, gains, offsets, fills)
                    store_rows(
                        results + (place * pixel_step + d) * ROWS, channel_step * ROWS, finished
                    )
                    d += samples
                    if d >= depth:
                        break
                weights = weights + count
            lines, y, x = min(ROWS, a.out_height - top), top, strip.left + left
            y = a.out_height - y - lines if a.flip_y else y
            write(a, results, dst, y, a.out_width - x - columns if a.flip_x else x, lines, columns)
            left += columns

    return filter_block


def _slider(build: Build) -> Any:
    planes, chunk, filter_down = build.planes, build.chunk, down_filter(build)
    shift = build.read.src.x_shift

    @outline
    def slide(
        a: Arguments, strip: Strip, taps: Taps, space: Floats, start: int, end: int, first: int,
        count: int,
    ) -> tuple[int, int]:  # fmt: skip
        """Slide the window until it covers the `count` samples from `first`.

        The window holds the samples from `start` to `end` on entry. Return its bounds afterwards.
        """
        window = space + a.window_start
        if first > end:
            first, count = first >> shift << shift, count + (first & shift)
            end = first
        for plane in range(planes):
            for i in range(plane * a.window, plane * a.window + end - first):
                store(window + i * ROWS, load(window + (i + first - start) * ROWS, ROWS))
        while end < first + count:
            some = min(strip.readable - end, chunk)
            filter_down(a, taps, end, some, space + a.filtered_start, window + (end - first) * ROWS)
            end += chunk
        return first, end

    return slide


def _writer(build: Build, storage: type) -> Any:
    planes, channels_first = build.planes, build.channels_first
    size = np.dtype(storage).itemsize
    lanes, side = 4 * LANES[build.isa] // size, PIECE // size

    @rowwise
    def store_row(line: Vector, row: int, dst: Any, pitch: int, lines: int, count: int) -> None:
        if row < lines:
            store_part(dst + row * pitch, line, count)

    @outline
    def write(
        a: Arguments, results: Any, dst: Any, top: int, left: int, lines: int, columns: int
    ) -> None:
        """Transpose a group's results back into rows of `dst`."""
        step = 1 if channels_first else planes * a.depth
        run, pitch = columns * step, a.out_width * step
        for plane in range(planes if channels_first else 1):
            for part in range(0, lines, side):
                corner = dst + ((plane * a.out_height + top + part) * pitch + left * step)
                for i in range(0, run, lanes):
                    corner_at = (plane * a.group + i) * ROWS + part
                    square = load_transposed(results + corner_at, ROWS, lanes, side)
                    for row in range(side):  # Prefetch the next group's destination.
                        prefetch(corner + (row * pitch + i + (-run if a.flip_x else run)))
                    if part + side <= lines and i + lanes <= run:
                        store_rows(corner + i, pitch, square)
                    else:
                        store_row(square, rows(side), corner + i, pitch, lines - part, run - i)

    return write


def _column_writer(build: Build, storage: type) -> Any:
    planes, channels_first, size = build.planes, build.channels_first, build.result.itemsize

    @outline
    def write(
        a: Arguments, results: Any, dst: Any, top: int, left: int, lines: int, columns: int
    ) -> None:
        """Write a group's results to a transposed `dst`, where each vector is part of a row."""
        ahead = -2 * ROWS if a.flip_y else 2 * ROWS  # A later block's destination is prefetched.
        for x in range(columns):
            pixel = (left + x) * a.out_height + top
            if channels_first:
                for plane in range(planes):
                    start = dst + (plane * a.out_height * a.out_width + pixel)
                    prefetch(start + ahead)
                    store_part(start, load(results + (plane * a.group + x) * ROWS, ROWS), lines)
            else:
                channels = load_rows(results + x * planes * ROWS, ROWS, planes, ROWS)
                prefetch_ahead(dst + (pixel + ahead) * planes, ROWS * planes * size, 0)
                store_part(dst + pixel * planes, interleave(channels), lines * planes)

    return write
