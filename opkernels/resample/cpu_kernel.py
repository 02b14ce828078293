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

from opkernels.image import cpu_pixels
from opkernels.image.cpu_frame import FRAME_WORDS
from opkernels.image.cpu_matrix import transformer
from opkernels.image.formats import FORMATS, PLANAR, SEMIPLANAR, Format
from opkernels.image.matrix import Matrix
from opkernels.resample.cpu import ROWS, SQUARE, Arguments
from opkernels.resample.cpu_taps import tap_finder
from opkernels.resample.view import BEGIN, END, FRACTION, ONE, RADIUS, STEP, VIEW_WORDS, Filter
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.shuffles import transpose
from opkernels.runtime.cpu.simd import (
    Vector,
    at_least,
    at_most,
    convert,
    fma,
    load,
    prefetch,
    splat,
    store,
)
from opkernels.runtime.cpu.target import LANES

ZERO = np.float32(0)
UNROLL = 8


def resampler(
    fmt: Format,
    dtype: str,
    matrix: Matrix,
    kind: Filter,
    result: str,
    channels_first: bool,
    plain: bool,
    isa: str,
) -> Callable[..., None]:
    sample, carrier = np.dtype(dtype).type, np.dtype(result.replace("float16", "uint16")).type
    planes, white = len(matrix.rows), np.iinfo(dtype).max if dtype != "float32" else 0
    overshoots = bool(white) and kind.method == "cubic"
    find_taps, find_row = tap_finder(kind), cpu_pixels.row_finder(fmt, sample)
    plan_strip, add_row = (
        _strip_planner(fmt, find_taps),
        _row_adder(fmt, sample, matrix, plain, isa),
    )

    side = ROWS if result == "uint8" else SQUARE  # of the transposes back

    @rowwise
    def load_result(row: int, src: Any) -> Vector:
        return load(src + row * ROWS, side, side)

    @rowwise
    def write(line: Vector, row: int, dst: Any, pitch: int, lines: int, count: int) -> None:
        if row < lines:
            store(dst + row * pitch, line, count)

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        views = pointer_to(np.int64, words[FRAME_WORDS + 2])
        view_y, frame = (views + image * 2 * VIEW_WORDS, 0) if views else (a.common_view, image)
        depth = a.depth if plain else 1
        channels = planes * depth
        dst = (
            pointer_to(carrier, words[FRAME_WORDS]) + image * channels * a.out_height * a.out_width
        )
        space = pointer_to(np.float32, words[FRAME_WORDS + 1]) + thread * a.share
        taps, units = pointer_to(np.int64, space), pointer_to(np.int64, space + a.units_at)
        weights, row_weights = space + a.weights_at, space + a.row_weights_at
        sums, turned = space + a.sums_at, space + a.turned_at
        results = pointer_to(carrier, space + a.results_at)
        compact, square = pointer_to(sample, space + a.compact_at), rows(SQUARE)

        stride = (view_y[STEP] >> FRACTION) + (view_y[STEP] < ONE)  # to what the next row will read
        left = 0
        while left < a.out_width:
            columns, start, pixels, sparse = plan_strip(
                a, view_y + VIEW_WORDS, left, taps, units, weights
            )
            for block in range(top, min(top + a.task_rows, a.out_height), ROWS):
                lines = min(ROWS, a.out_height - block)
                for part in range(0, ROWS, SQUARE):
                    for row in range(SQUARE):
                        first, count = find_taps(view_y, block + part + row, row_weights, 1 << 30)
                        line = sums + row * planes * a.pitch
                        for tap in range(count if pixels else 0):
                            source = find_row(words, frame, first + tap)
                            ahead = find_row(words, frame, first + tap + stride)
                            add_row(
                                a,
                                source,
                                ahead,
                                start,
                                pixels,
                                sparse,
                                units,
                                compact,
                                line,
                                row_weights[tap],
                                tap,
                                tap == 0 or (first + tap) % 2 == 0,
                            )
                        for i in range(0 if count else planes * a.pitch):
                            line[i] = ZERO
                    for plane in range(planes):
                        for i in range(plane * a.pitch, plane * a.pitch + pixels * depth, SQUARE):
                            turning = transpose(_load_row(square, sums + i, planes * a.pitch))
                            _store_row(turning, square, turned + (i * ROWS + part), ROWS)

                for row in range(ROWS):
                    sums[row] = 0.0 if view_y[BEGIN] <= block + row < view_y[END] else 1.0
                filled_rows = load(sums, ROWS, ROWS)
                pixel_step, plane_step = (1, columns) if channels_first else (channels, 1)
                for plane in range(planes):
                    gain, offset = splat(a.levels[plane], ROWS), splat(a.levels[4 + plane], ROWS)
                    fill, weight = a.levels[8 + plane], weights
                    border = filled_rows * fill
                    for x in range(columns):
                        first, count = taps[2 * x], taps[2 * x + 1]
                        for d in range(depth):
                            column = turned + (plane * a.pitch + first * depth + d) * ROWS
                            total = splat(ZERO, ROWS)
                            for tap in range(count):
                                total = fma(
                                    splat(weight[tap], ROWS),
                                    load(column + tap * depth * ROWS, ROWS, ROWS),
                                    total,
                                )
                            if not plain:
                                if overshoots:
                                    total = at_most(at_least(total, 0), white)
                                total = fma(total + border if count else total + fill, gain, offset)
                            at = x * pixel_step + plane * plane_step + d
                            store(results + at * ROWS, convert(total, carrier), ROWS)
                        weight = weight + count

                run, pitch = columns * pixel_step, a.out_width * pixel_step
                for plane in range(planes if channels_first else 1):
                    for part in range(0, lines, side):
                        corner = dst + (
                            (plane * a.out_height + block + part) * pitch + left * pixel_step
                        )
                        for i in range(0, run, side):
                            turned_back = transpose(
                                load_result(rows(side), results + ((plane * run + i) * ROWS + part))
                            )
                            write(turned_back, rows(side), corner + i, pitch, lines - part, run - i)
            left += columns

    return run_task


@rowwise
def _load_row(row: int, src: Floats, pitch: int) -> Vector:
    return load(src + row * pitch, SQUARE, SQUARE)


@rowwise
def _store_row(line: Vector, row: int, dst: Floats, pitch: int) -> None:
    store(dst + row * pitch, line, SQUARE)


def _strip_planner(fmt: Format, find_taps: Any) -> Any:
    shift = int(fmt.subsampled)  # a unit is a pixel, or the two that share their chroma

    @inline
    def plan_strip(
        a: Arguments, view: Longs, left: int, taps: Longs, units: Longs, weights: Floats
    ) -> tuple[int, int, int, bool]:
        """Take as many columns from `left` as fit, and list their taps, weights and source units.

        Gives the columns, where their source starts and its pixels, and whether it has gaps.
        `taps` gets each column's first pixel among those, and its count.
        """
        columns = used = listed = 0
        # Copying a unit costs about as much as filtering two.
        sparse = view[STEP] > 2 * (2 * view[RADIUS] + shift * ONE)
        while columns < min(a.most_columns, a.out_width - left):
            first, count = find_taps(view, left + columns, weights + used, a.most_weights - used)
            if count:
                low, high = first >> shift, (first + count - 1) >> shift
                if listed:
                    low = max(low, units[listed - 1] + 1) if sparse else units[listed - 1] + 1
                if (
                    used + count > a.most_weights
                    or (listed + high + 1 - low) << shift > a.most_pixels
                ):
                    break
                for unit in range(low, high + 1):
                    units[listed] = unit
                    listed += 1
                first += (listed - 1 - units[listed - 1]) << shift
            taps[2 * columns], taps[2 * columns + 1] = first, count
            columns, used = columns + 1, used + count
        start = units[0] << shift if listed else 0
        return columns, start, min(listed << shift, a.width - start), sparse

    return plan_strip


def _row_adder(fmt: Format, sample: type, matrix: Matrix, plain: bool, isa: str) -> Any:
    size = np.dtype(sample).itemsize
    lanes, shift = 4 * LANES[isa] // size, int(fmt.subsampled)
    read, transform = cpu_pixels.reader(fmt, lanes), transformer(matrix, fmt, FORMATS["RGB"], isa)
    # The samples of a pixel in the first plane; then of a unit in the second, and in the third.
    luma = fmt.row_samples
    second, third = {SEMIPLANAR: (2, 0), PLANAR: (1, 1)}.get(fmt.layout, (0, 0))
    planes = len(matrix.rows)
    gather = _gatherer(4 if plain else 1 << ((luma << shift) - 1).bit_length(), size)
    gather_chroma = _gatherer(max(second, 1), size)

    @inline
    def add_row(
        a: Arguments, row: Any, ahead: Any, start: int, pixels: int, sparse: bool, units: Longs, compact: Any,
        line: Floats, weight: float, tap: int, new_chroma: bool,
    ) -> None:  # fmt: skip
        """Add a source row's strip, times `weight`, to each plane of `line`; or with tap 0, set it."""
        depth = a.depth if plain else 1
        if sparse:
            count, pairs = (pixels + shift) >> shift, (a.width + 1) >> 1
            gather(
                compact,
                row[0],
                ahead[0],
                units,
                count,
                luma * depth << shift,
                a.width * luma * depth,
            )
            if second and new_chroma:
                gather_chroma(
                    compact + 2 * a.pitch, row[1], ahead[1], units, count, second, pairs * second
                )
            if third and new_chroma:
                gather_chroma(
                    compact + 3 * a.pitch, row[2], ahead[2], units, count, third, pairs * third
                )
            row, start = (compact, compact + 2 * a.pitch, compact + 3 * a.pitch), 0
        # Whole vectors may be read up to the end of the row, or anywhere in the copy.
        readable = a.pitch if sparse else (a.width - start) * depth
        for x in range(0, pixels * depth, lanes):
            if not sparse:
                for at in range(0, lanes * luma, 64 // size):
                    prefetch(ahead[0] + ((start * depth + x) * luma + at))
            values = transform(read(row, start * depth + x, min(readable - x, lanes)))
            _accumulate(values, rows(planes), line + x, a.pitch, weight, tap)

    return add_row


def _gatherer(chunk: int, size: int) -> Any:
    @inline
    def gather(
        dst: Any, src: Any, ahead: Any, units: Longs, count: int, step: int, end: int
    ) -> None:
        """In whole chunks where the row has room: the excess is overwritten by the next."""
        quick = count if step <= chunk else 0
        while quick and units[quick - 1] * step + chunk > end:
            quick -= 1
        quick -= quick % UNROLL
        for group in range(0, quick, UNROLL):
            for i in range(UNROLL):
                store(
                    dst + (group + i) * step,
                    load(src + units[group + i] * step, chunk, chunk),
                    chunk,
                )
        for k in range(quick, count):
            for i in range(min(step, end - units[k] * step)):
                dst[k * step + i] = src[units[k] * step + i]
        for at in range(units[0] * step, units[count - 1] * step + 1, 64 // size):
            prefetch(ahead + at)

    return gather


@rowwise
def _accumulate(
    values: Vector, plane: int, line: Floats, pitch: int, weight: float, tap: int
) -> None:
    at, floats = line + plane * pitch, convert(values, np.float32)
    if tap:
        store(
            at,
            fma(floats, splat(weight, values.lanes), load(at, values.lanes, values.lanes)),
            values.lanes,
        )
    else:
        store(at, floats * weight, values.lanes)
