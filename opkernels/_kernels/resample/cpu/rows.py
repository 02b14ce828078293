"""This module lists the source rows of a block and filters them vertically, on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import (
    address_of,
    inline,
    on_stack,
    outline,
    pointer_to,
    rows,
    rowwise,
)
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.shuffles import load_transposed
from opkernels._backends.cpu.simd import (
    ZERO,
    Vector,
    fma,
    load,
    load_part,
    prefetch,
    splat,
    store,
    store_rows,
)
from opkernels._backends.cpu.target import LANES
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.cpu.cell_code import Step, cell_width
from opkernels._kernels.pixels.cpu.rows import Rows, prefetch_ahead, row_finder
from opkernels._kernels.pixels.formats import Component
from opkernels._kernels.resample.cpu.launcher import ROWS, Arguments, Build
from opkernels._kernels.resample.cpu.staging import row_stager
from opkernels._kernels.resample.cpu.taps import Strip

UNROLL = 4
PREFETCH_BYTES = 256  # the prefetch distance along a row, in bytes


class Taps(NamedTuple):
    """These are the vertical taps of a block, listed for one result row after another."""

    bounds: Longs  # row i has the taps from bounds[i] to bounds[i + 1]
    addresses: Longs  # of each tap's source row, in three planes
    weights: Floats
    first_lane: int  # of the block's first row; a flipped block fills the lanes backwards
    lane_step: int


def row_lister(build: Build, find_taps: Any) -> Any:
    fmt, sample, find_rows = build.read.src, build.read.dtype.numpy.type, _row_source(build)
    planes, x_shift, y_shift = len(fmt.planes), fmt.x_shift, fmt.y_shift
    # These are the samples per pixel in the first plane, and per unit (see Strip) in the others.
    first, other = build.samples * fmt.planes[0].step, fmt.planes[-1].step
    gather, gather_other = _gatherer(build, first << x_shift), _gatherer(build, other)

    @outline
    def list_rows(
        frame: Longs, a: Arguments, strip: Strip, view: Longs, image: int, top: int, space: Floats
    ) -> Taps:
        """Return the taps of the block at row `top`, compacting its rows if the strip is sparse."""
        bounds, weights = pointer_to(np.int64, space + a.rows_start), space + a.row_weights_start
        addresses, listed = bounds + (ROWS + 1), 0
        length = ((a.width + x_shift) >> x_shift) * other
        u = v = compact = pointer_to(sample, space + a.compact_start)
        slots, state = pointer_to(sample, space + a.slots_start), on_stack(np.int64, 2)
        bounds[0], state[0], state[1] = 0, -1, -1
        for row in range(ROWS):
            low, count = find_taps(view, top + row, weights + listed, 1 << 30)
            next_low = find_taps(view, top + row + 1, weights, 0)[0] if strip.runs else 0
            for at in range(low, low + count):
                following = at + 1 if at + 1 < low + count else next_low
                source, ahead = find_rows(frame, a, strip, image, at, following, slots, state)
                if strip.runs:
                    y = compact + listed * planes * a.compact_pitch
                    gather(y, source[0], ahead[0], strip, a.width * first)
                    if planes > 1 and (at == low or at & y_shift == 0):
                        u, v = y + a.compact_pitch, y + 2 * a.compact_pitch
                        gather_other(u, source[1], ahead[1], strip, length)
                        if planes > 2:
                            gather_other(v, source[2], ahead[2], strip, length)
                    source = (y, u, v)
                addresses[3 * listed] = address_of(source[0])
                addresses[3 * listed + 1] = address_of(source[1])
                addresses[3 * listed + 2] = address_of(source[2])
                listed += 1
            bounds[row + 1] = listed
        lines = min(ROWS, a.out_height - top)
        return Taps(bounds, addresses, weights, lines - 1 if a.flip_y else 0, 1 - 2 * a.flip_y)

    return list_rows


def _row_source(build: Build) -> Any:
    """Return a helper that finds row `y` and the row to prefetch, each in three planes."""
    c = build.conversion
    find, shift = row_finder(c.dtype.numpy.type), c.src.y_shift
    stage: Any = row_stager(c, build.isa) if c.has_neighbours else None

    @inline
    def in_planes(frame: Longs, image: int, y: int) -> Any:
        half = y >> shift
        return find(frame, 0, image, y), find(frame, 1, image, half), find(frame, 2, image, half)

    def in_place(
        frame: Longs, a: Arguments, strip: Strip, image: int, y: int, following: int, slots: Any,
        state: Longs,
    ) -> Any:  # fmt: skip
        return in_planes(frame, image, y), in_planes(frame, image, following)

    def staged(
        frame: Longs, a: Arguments, strip: Strip, image: int, y: int, following: int, slots: Any,
        state: Longs,
    ) -> Any:  # fmt: skip
        row = stage(frame, a, image, y, strip.low, strip.high, slots, state)
        return (row, row, row), (row, row, row)

    return inline(staged if c.has_neighbours else in_place)


def _gatherer(build: Build, unit: int) -> Any:
    """Return a function that compacts one row of a plane that has `unit` samples per unit."""
    taps = build.filter.most_taps or 1
    longest = taps // 2 + 1 if build.read.src.x_shift else taps
    chunk = 1 << (longest * unit - 1).bit_length()
    size = build.read.dtype.itemsize

    @inline
    def gather(dst: Any, src: Any, ahead: Any, strip: Strip, end: int) -> None:
        """Copy each run as a whole chunk from `src`, a row of `end` samples.

        The next run overwrites the excess. The same offsets are prefetched from the row `ahead`.
        """
        places, safe_runs = strip.places, strip.runs
        while safe_runs and places[2 * safe_runs - 2] * unit + chunk > end:
            safe_runs -= 1
        for group in range(0, safe_runs - UNROLL + 1, UNROLL):
            for i in range(UNROLL):
                at = places[2 * (group + i)] * unit
                if i % 2 == 0 or size > 1:
                    prefetch(ahead + at)
                store(dst + places[2 * (group + i) + 1] * unit, load(src + at, chunk))
        for k in range(safe_runs - safe_runs % UNROLL, strip.runs):
            at = places[2 * k] * unit
            store(dst + places[2 * k + 1] * unit, load_part(src + at, chunk, end - at))

    return gather


def _chunk_reader(build: Build) -> Any:
    """Return a helper that gives each channel of `count` pixels from `x` on, as a vector."""
    c, lanes = build.read, build.chunk
    sample, size = c.dtype.numpy.type, c.dtype.itemsize
    if build.plain:

        @inline
        def read_samples(addresses: Longs, x: int, count: int) -> Any:
            start = pointer_to(sample, addresses[0]) + x
            prefetch_ahead(start, lanes * size, PREFETCH_BYTES)
            return (load_part(start, lanes, count),)

        return read_samples

    separate = tuple(Component(name, i, 1, 0) for i, name in enumerate(c.dst.channels))
    c = c._replace(dst=c.dst._replace(components=separate))
    step = Step(c, cell.traced(c, 1, cell_width(c)), build.isa)
    evaluate, inputs = step.evaluator(lanes), Rows(step.cell.inputs, c.dtype, step.cells)
    _, room, spare = inputs.spares()
    stage, prefetch_all = inputs.stager(), inputs.prefetcher(PREFETCH_BYTES)
    planes = tuple(row.plane for row in step.cell.inputs)
    steps, _, shifts, _ = zip(*(row.layout for row in step.cell.inputs), strict=True)

    @rowwise
    def start_of(addresses: Longs, plane: int, x: int, step: int, shift: int) -> Any:
        return pointer_to(sample, addresses[plane]) + (x >> shift) * step

    @inline
    def read_pixels(addresses: Longs, x: int, count: int) -> Any:
        starts = start_of(addresses, planes, x, steps, shifts)
        prefetch_all(starts)
        if count < lanes:
            copies = spare(on_stack(sample, room))
            stage(copies, starts, 0, count)
            starts = copies
        return evaluate(starts)

    return read_pixels


def down_filter(build: Build) -> Any:
    planes, lanes, side, read = build.planes, build.chunk, LANES[build.isa], _chunk_reader(build)

    @rowwise
    def zeros(plane: int) -> Vector:
        return splat(ZERO, lanes)

    @outline
    def filter_down(
        a: Arguments, taps: Taps, x: int, count: int, filtered: Floats, transposed: Floats
    ) -> None:
        """Filter `count` samples from column `x` vertically, for each row of the block.

        The results go into `filtered`, and from there into `transposed`, which gets one vector for
        each sample of each plane.
        """
        for row in range(ROWS):
            acc = zeros(rows(planes))
            for tap in range(taps.bounds[row], taps.bounds[row + 1]):
                acc = add_tap(read(taps.addresses + 3 * tap, x, count), taps.weights[tap], acc)
            lane = (taps.first_lane + row * taps.lane_step) % ROWS
            store_rows(filtered + lane * lanes, ROWS * lanes, acc)
        for plane in range(planes):
            for part in range(0, ROWS, side):
                for i in range(0, count, side):
                    square = load_transposed(
                        filtered + ((plane * ROWS + part) * lanes + i), lanes, side, side
                    )
                    store_rows(transposed + ((plane * a.window + i) * ROWS + part), ROWS, square)

    return filter_down


@rowwise
def add_tap(values: Vector, weight: float, total: Vector) -> Vector:
    return fma(convert(values, np.float32), splat(weight, values.lanes), total)
