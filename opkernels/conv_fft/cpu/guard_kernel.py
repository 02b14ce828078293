"""This routine applies the guard of ../guard.py to one output channel of a tile, on the CPU.

Tiling: a strip is `height` rows of one vector of outputs. Down a segment, the strip's windows slide
through registers, so that one load serves every row.

Contract: `plane` is the whole inverse transform, which must be finite. The routine stages the
tile's input again, without its outliers, in `guard.inputs_start` of the thread's workspace.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.simd import (
    ZERO,
    Vector,
    fma,
    lane_sum,
    load,
    load_part,
    load_rows,
    splat,
    store,
    store_part,
)
from opkernels._core.scalars import Scalar, if_less
from opkernels._kernels.conv.cpu.abi import Box, Buffers, View
from opkernels._kernels.conv.cpu.product import repeated
from opkernels.conv_fft.cpu.abi import Arguments
from opkernels.conv_fft.cpu.outliers import WIDE, clear_outliers
from opkernels.conv_fft.guard import (
    EXACT_BELOW,
    INPUT_NOISE,
    MARGIN,
    MEAN_NOISE,
    PEAK_NOISE,
    PROBE_PACE,
    WORST_NOISE,
)


class Survey(NamedTuple):
    mean: float  # of the magnitudes
    peak: float
    is_whole: bool


class Strip(NamedTuple):
    inputs: Floats  # the first output's window
    outputs: Floats
    rows: int  # This and `columns` count the outputs from here to the box's edge.
    columns: int
    channel: int


def _nearest_whole(x: Scalar) -> Scalar:
    large = 2.0**23  # From here on, every float32 is a whole number.
    return if_less(abs(x), large, if_less(x, 0, x - large + large, x + large - large), x)


_rounded, _magnitude = lanewise(_nearest_whole), lanewise(abs)
_larger = lanewise(lambda x, y: if_less(x, y, y, x))


@inline
def _survey(plane: Floats, count: int, test_whole: bool) -> Survey:
    total = peak = fraction = splat(ZERO, WIDE)
    for i in range(0, count, WIDE):
        size = _magnitude(load(plane + i, WIDE))
        total, peak = total + size, _larger(peak, size)
        if test_whole:
            fraction = fraction + _magnitude(size - _rounded(size))
    largest = np.float64(lane_sum(f.lane_maximum(peak) * np.float32(1 / WIDE)))
    return Survey(lane_sum(total) / count, largest, test_whole and lane_sum(fraction) == 0)


@rowwise
def _add_product(acc: Vector, x: Vector, w: Vector) -> Vector:
    return fma(x, w, acc)


@rowwise
def _plus(x: Vector, y: Vector) -> Vector:
    return x + y


@rowwise
def _minus(x: Vector, y: Vector) -> Vector:
    return x - y


@rowwise
def _shortfall(first: Vector, second: Vector, enough: float, on_pace: float) -> Vector:
    """Return 1 in the lanes where `first` is below `enough` and `second` is below `on_pace`."""
    one, zero = f.like(first, 1), f.like(first, 0)
    behind = f.if_less(second, f.like(first, on_pace), one, zero)
    return f.if_less(first, f.like(first, enough), behind, zero)


@inline
def _any(flags: Any) -> bool:
    total = flags[0]
    for more in flags[1:]:
        total = total + more
    return lane_sum(total) > 0


def _segment_summer(lanes: int, height: int, term: Any) -> Any:
    """Return the helper that sums `term(x) * term(w)` over one segment, for a whole strip."""
    terms, held = rowwise(lambda x: term(x)), height - 1

    @inline
    def sum_segment(a: Arguments, strip: Strip, number: int) -> Any:
        layer, guard, pitch = a.layer, a.guard, a.fft.columns
        start = pointer_to(np.int32, guard.starts)
        start = start + 2 * (strip.channel * guard.segments.number + number)
        x = strip.inputs + (start[0] * pitch + start[1])
        w = a.repair.weights + ((strip.channel * layer.taps_y + start[0]) * layer.taps_x + start[1])
        acc = repeated(rows(height), splat(ZERO, lanes))
        above = terms(load_rows(x, pitch, held, lanes))
        for r in range(min(guard.segments.taps, layer.taps_y - start[0])):
            window = above + terms(load_rows(x + (r + held) * pitch, pitch, 1, lanes))
            acc = _add_product(acc, window, term(splat(w[r * layer.taps_x], lanes)))
            above = window[1:]
        return acc

    return sum_segment


def guard(lanes: int, height: int) -> Callable[..., None]:
    sum_magnitudes = _segment_summer(lanes, height, _magnitude)
    sum_products = _segment_summer(lanes, height, inline(lambda x: x))

    @rowwise
    def output_magnitude(row: int, a: Arguments, strip: Strip) -> Vector:
        """Return |y|, and infinity for the lanes outside the box, which thus need no check."""
        count = strip.columns if row < strip.rows else 0
        size = _magnitude(load_part(strip.outputs + row * a.fft.columns, lanes, count))
        index = load(a.guard.lane_numbers, lanes)
        return f.if_less(index, f.like(size, count), size, f.like(size, np.inf))

    @rowwise
    def write(values: Vector, row: int, a: Arguments, strip: Strip) -> None:
        if row < strip.rows:
            store_part(strip.outputs + row * a.fft.columns, values, strip.columns)

    @inline
    def is_accurate(a: Arguments, strip: Strip, enough: float) -> bool:
        sizes, count = output_magnitude(rows(height), a, strip), a.guard.segments.number
        probed, done = repeated(rows(height), splat(ZERO, lanes)), 0
        while _any(_shortfall(sizes, probed, enough, enough)):
            on_pace = enough * PROBE_PACE * done / count
            if done == count or _any(_shortfall(sizes, probed, enough, on_pace)):
                return False
            probed, done = _plus(probed, sum_magnitudes(a, strip, done)), done + 1
        return True

    @inline
    def is_black(a: Arguments, strip: Strip) -> bool:
        """Return whether a strip's windows hold only zeros, as in a black part of an image."""
        width = min(lanes, strip.columns) + a.layer.taps_x - 1
        for y in range(min(height, strip.rows) + a.layer.taps_y - 1):
            row, total = strip.inputs + y * a.fft.columns, splat(ZERO, lanes)
            for x in range(0, width, lanes):
                total = total + _magnitude(load_part(row + x, lanes, width - x))
            if lane_sum(total) != 0:
                return False
        return True

    @inline
    def recompute(a: Arguments, strip: Strip) -> None:
        """Sum the windows directly. Kahan's compensation keeps the largest filters accurate."""
        total = lost = repeated(rows(height), splat(ZERO, lanes))
        for number in range(0 if is_black(a, strip) else a.guard.segments.number):
            addend = _minus(sum_products(a, strip, number), lost)
            before, total = total, _plus(total, addend)
            lost = _minus(_minus(total, before), addend)
        write(total, rows(height), a, strip)

    def run(io: Buffers, a: Arguments, workspace: Floats, plane: Floats, box: Box) -> None:
        layer, fft, area = a.layer, a.fft, 2 * a.fft.points
        inputs, constants = workspace + a.guard.inputs_start, a.guard.filters + 2 * box.channel
        top, left = box.top - layer.pad_top, box.left - layer.pad_left
        source = Box(box.image, top, left, fft.rows, fft.columns, box.channel // layer.group_out, 1)
        call(layer.stage, io, layer, source, View(inputs, fft.columns, a.plane_pitch), 1, 1)
        clear_outliers(inputs, area)

        x, y = _survey(inputs, area, constants[1] != 0), _survey(plane, area, False)
        of_inputs = INPUT_NOISE * constants[0] * x.peak
        enough = MARGIN * (MEAN_NOISE * y.mean + PEAK_NOISE * y.peak + of_inputs)
        if x.is_whole:
            for i in range(0, area, WIDE):
                store(plane + i, _rounded(load(plane + i, WIDE)))
            if WORST_NOISE * y.peak + of_inputs < 0.5:
                return
            enough = max(enough, EXACT_BELOW + enough / MARGIN)

        outputs = plane + ((layer.taps_y - 1) * fft.columns + layer.taps_x - 1)
        for row in range(0, box.rows, height):
            for column in range(0, box.columns, lanes):
                at = row * fft.columns + column
                strip = Strip(
                    inputs + at, outputs + at, box.rows - row, box.columns - column, box.channel
                )
                if not is_accurate(a, strip, enough):
                    recompute(a, strip)

    return run
