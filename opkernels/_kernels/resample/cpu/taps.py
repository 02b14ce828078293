"""This module finds a filter's taps and weights, and plans the CPU kernel's strips of columns.

A `view` argument points to the View of one axis: see opkernels/_kernels/resample/view.py.
"""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._kernels.resample.cpu.launcher import Arguments, Build
from opkernels._kernels.resample.view import (
    BEGIN,
    DROPPED_BITS,
    END,
    FIRST,
    FRACTION,
    LAST,
    ONE,
    ORIGIN,
    RADIUS,
    STEP,
    Filter,
)


class Strip(NamedTuple):
    """A strip is a range of result columns, with their horizontal taps.

    A sparse strip reads a compacted copy of the source's rows, which holds only the run of units
    that each column needs. A unit is one pixel, or the two pixels that share their chroma.
    """

    left: int
    columns: int
    taps: Longs  # for each column, its first pixel in a row and its number of taps
    weights: Floats  # the taps' weights, column after column
    readable: int  # the samples that may be read from a row
    low: int  # the source's columns that it needs
    high: int
    runs: int  # the number of runs, which is 0 unless the strip is sparse
    places: Longs  # for each run, its first unit in the source and in the copy


def tap_finder(kind: Filter) -> Any:
    nearest, linear, area = (kind.method == method for method in ("nearest", "linear", "area"))
    replicates, a = kind.replicates, kind.sharpness

    @inline
    def find(view: Longs, i: int, weights: Floats, room: int) -> tuple[int, int]:
        """Return the first pixel that output `i` reads and its number of taps, or 0s for padding.

        The weights are written only if there are at most `room` of them.
        """
        if not view[BEGIN] <= i < view[END]:
            return 0, 0
        centre, radius = view[ORIGIN] + (i - view[BEGIN]) * view[STEP], view[RADIUS]
        if nearest:
            low = high = (centre + ONE // 2) >> FRACTION
        else:
            centre = (centre + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS
            low, high = ((centre - radius) >> FRACTION) + 1, (centre + radius - 1) >> FRACTION
        first, last = (
            min(max(low, view[FIRST]), view[LAST]),
            min(max(high, view[FIRST]), view[LAST]),
        )
        if last - first < room:
            if not replicates:
                low, high = first, last
            reach, total, previous = radius / ONE, 0.0, -1
            for j in range(low, high + 1):
                distance = abs((j << FRACTION) - centre) / ONE
                if nearest:
                    weight = 1.0
                elif linear:
                    weight = reach - distance
                elif area:
                    weight = min(reach - distance, 2 * reach - 1, 1.0)
                else:
                    x = distance * (2 / reach)
                    weight = (x - 1) * (
                        ((a + 2) * x - 1) * x - 1 if x < 1 else a * (x - 2) * (x - 2)
                    )
                at = min(max(j, first), last) - first
                weights[at] = weight + weights[at] if at == previous else weight
                total, previous = total + weight, at
            norm = np.float32(1 / total)
            for at in range(last - first + 1):
                weights[at] = weights[at] * norm if last > first else np.float32(1)
        return first, last - first + 1

    return find


def strip_planner(build: Build, find_taps: Any) -> Any:
    shift, samples = build.read.src.x_shift, build.samples
    narrow = build.filter.most_taps is not None

    @inline
    def plan_strip(a: Arguments, view: Longs, left: int, space: Floats) -> Strip:
        """Return the widest strip that starts at column `left` and fits in the workspace."""
        taps, places = pointer_to(np.int64, space), pointer_to(np.int64, space + a.places_start)
        weights, columns, used, runs, units = space + a.weights_start, 0, 0, 0, 0
        # Compaction pays off once it skips more than half of the source's columns.
        sparse = narrow and a.depth == samples and view[STEP] > 2 * (2 * view[RADIUS] + shift * ONE)
        leftmost, right = a.width, 0
        while columns < min(a.most_columns, a.out_width - left):
            first, count = find_taps(view, left + columns, weights + used, a.most_weights - used)
            if used + count > a.most_weights or units << shift > a.most_copied:
                break
            if count:
                leftmost, right = min(leftmost, first), first + count
            if sparse and count:
                low, end = first >> shift, ((first + count - 1) >> shift) + 1
                places[2 * runs], places[2 * runs + 1] = low, units
                first, runs, units = first + ((units - low) << shift), runs + 1, units + end - low
            taps[2 * columns], taps[2 * columns + 1] = first, count
            columns, used = columns + 1, used + count
        readable = a.compact_pitch if runs else a.width * a.depth
        return Strip(left, columns, taps, weights, readable, leftmost, right, runs, places)

    return plan_strip
