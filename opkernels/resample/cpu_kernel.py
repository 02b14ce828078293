"""Resampling on the CPU: read, convert colour, filter down, filter across, normalise, write.

Tiling: a task takes some rows of one result, a strip of columns at a time, in blocks of ROWS rows.
Filtering down runs along the source's rows, in vectors. The block is then transposed, so that
filtering across is vector work too, with a row in each lane and no gathers; and transposed back.
Where a strip needs few of the source's columns, those are first copied together.

Contract: `words` is the source's frame, then the addresses of the result, the workspace and the
views, which may be null. Nothing outside the source's rows is read.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels.image.cpu_frame import FRAME_WORDS
from opkernels.resample.cpu import ROWS, SQUARE, Arguments, Build
from opkernels.resample.cpu_rows import row_summer
from opkernels.resample.cpu_taps import Strip, strip_planner, tap_finder
from opkernels.resample.view import BEGIN, END, FRACTION, STEP, VIEW_WORDS
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.numbers import convert
from opkernels.runtime.cpu.shuffles import transpose
from opkernels.runtime.cpu.simd import (
    ZERO,
    Vector,
    at_least,
    at_most,
    fma,
    load,
    splat,
    store,
    store_part,
)


def resampler(build: Build) -> Callable[..., None]:
    planes, plain, find_taps = len(build.matrix.rows), build.plain, tap_finder(build.filter)
    carrier = np.dtype(build.result.replace("float16", "uint16")).type
    plan_strip, sum_rows = strip_planner(build.format, find_taps), row_summer(build)
    filter_across, write = _across(build, carrier), _writer(build, carrier)

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        depth = a.depth if plain else 1
        dst = pointer_to(carrier, words[FRAME_WORDS])
        dst = dst + image * planes * depth * a.out_height * a.out_width
        space = pointer_to(np.float32, words[FRAME_WORDS + 1]) + thread * a.share
        views = pointer_to(np.int64, words[FRAME_WORDS + 2])
        down, source = (views + image * 2 * VIEW_WORDS, 0) if views else (a.common_view, image)
        sums, turned, stride = (
            space + a.sums_at,
            space + a.turned_at,
            max(down[STEP] >> FRACTION, 1),
        )

        left = 0
        while left < a.out_width:
            strip = plan_strip(a, down + VIEW_WORDS, left, space)
            left += strip.columns
            for block in range(top, min(top + a.task_rows, a.out_height), ROWS):
                for part in range(0, ROWS, SQUARE):
                    for row in range(SQUARE):
                        line, y = sums + row * planes * a.pitch, block + part + row
                        first, count = find_taps(down, y, space + a.row_weights_at, 1 << 30)
                        if count and strip.pixels:
                            sum_rows(words, a, strip, source, first, count, stride, space, line)
                        else:
                            for i in range(planes * a.pitch):
                                line[i] = ZERO
                    for plane in range(planes):
                        for x in range(0, strip.pixels * depth, SQUARE):
                            at = plane * a.pitch + x
                            square = transpose(_load_row(rows(SQUARE), sums + at, planes * a.pitch))
                            _store_row(square, rows(SQUARE), turned + (at * ROWS + part))
                for row in range(ROWS):
                    sums[row] = 0.0 if down[BEGIN] <= block + row < down[END] else 1.0
                filter_across(a, strip, space, load(sums, ROWS))
                write(a, strip, space, dst, block)

    return run_task


@rowwise
def _load_row(row: int, src: Floats, pitch: int) -> Vector:
    return load(src + row * pitch, SQUARE)


@rowwise
def _store_row(line: Vector, row: int, dst: Floats) -> None:
    store(dst + row * ROWS, line)


def _across(build: Build, carrier: type) -> Any:
    planes, plain, channels_first = len(build.matrix.rows), build.plain, build.channels_first
    overshoots = build.dtype != "float32" and build.filter.method == "cubic"
    white = np.iinfo(build.dtype).max if overshoots else 0

    @inline
    def filter_across(a: Arguments, strip: Strip, space: Floats, filled: Vector) -> None:
        """Make the block's results, in the order of a row of the result but still with a row in
        each lane. `filled` is 1 in the lanes of rows that are filled, whose sums are 0."""
        depth, results = a.depth if plain else 1, pointer_to(carrier, space + a.results_at)
        pixel_step, plane_step = (1, strip.columns) if channels_first else (planes * depth, 1)
        for plane in range(planes):
            gain, offset = splat(a.levels[plane], ROWS), splat(a.levels[4 + plane], ROWS)
            fill, weights = a.levels[8 + plane], strip.weights
            for x in range(strip.columns):
                first, count = strip.taps[2 * x], strip.taps[2 * x + 1]
                for d in range(depth):
                    column = space + (a.turned_at + (plane * a.pitch + first * depth + d) * ROWS)
                    total = splat(ZERO, ROWS)
                    for tap in range(count):
                        values = load(column + tap * depth * ROWS, ROWS)
                        total = fma(splat(weights[tap], ROWS), values, total)
                    if not plain:
                        if overshoots:
                            total = at_most(at_least(total, 0), white)
                        total = fma(total + filled * fill if count else total + fill, gain, offset)
                    at = x * pixel_step + plane * plane_step + d
                    store(results + at * ROWS, convert(total, carrier))
                weights = weights + count

    return filter_across


def _writer(build: Build, carrier: type) -> Any:
    planes, channels_first = len(build.matrix.rows), build.channels_first
    side = ROWS if build.result == "uint8" else SQUARE

    @rowwise
    def load_sample(i: int, src: Any) -> Vector:
        return load(src + i * ROWS, side)

    @rowwise
    def store_row(line: Vector, row: int, dst: Any, pitch: int, lines: int, count: int) -> None:
        if row < lines:
            store_part(dst + row * pitch, line, count)

    @inline
    def write(a: Arguments, strip: Strip, space: Floats, dst: Any, top: int) -> None:
        """Transpose the block's results back into rows of `dst`."""
        results, step = (
            pointer_to(carrier, space + a.results_at),
            1 if channels_first else planes * a.depth,
        )
        run, pitch, lines = strip.columns * step, a.out_width * step, min(ROWS, a.out_height - top)
        for plane in range(planes if channels_first else 1):
            for part in range(0, lines, side):
                corner = dst + ((plane * a.out_height + top + part) * pitch + strip.left * step)
                for i in range(0, run, side):
                    square = load_sample(rows(side), results + ((plane * run + i) * ROWS + part))
                    store_row(
                        transpose(square), rows(side), corner + i, pitch, lines - part, run - i
                    )

    return write
