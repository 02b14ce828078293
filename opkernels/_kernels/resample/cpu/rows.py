"""This module lists the source rows of a block and filters them vertically, on the CPU."""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import address_of, inline, outline, pointer_to, rows, rowwise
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
from opkernels._kernels.pixels.cpu import pixel_io
from opkernels._kernels.pixels.cpu.matrix import transformer
from opkernels._kernels.pixels.formats import FORMATS, PLANAR, SEMIPLANAR
from opkernels._kernels.resample.cpu.launcher import ROWS, Arguments, Build
from opkernels._kernels.resample.cpu.taps import Strip

UNROLL = 4
PREFETCH_BYTES = 256  # the prefetch distance along a row, in bytes


class Taps(NamedTuple):
    """These are the vertical taps of a block, listed for one result row after another."""

    bounds: Longs  # row i has the taps from bounds[i] to bounds[i + 1]
    addresses: Longs  # of each tap's source row, in three planes
    weights: Floats


def row_lister(build: Build, find_taps: Any) -> Any:
    fmt, sample = build.format, np.dtype(build.dtype).type
    shift, find_row = int(fmt.subsampled), pixel_io.row_finder(fmt, sample)
    # `first` is the samples per pixel in the first plane. `second` and `third` are the samples per
    # unit (see Strip) in the chroma planes.
    first = build.samples * fmt.row_samples
    second, third = {SEMIPLANAR: (2, 0), PLANAR: (1, 1)}.get(fmt.layout, (0, 0))
    gather, gather_chroma = _gatherer(build, first << shift), _gatherer(build, max(second, 1))
    planes = 3 if second else 1

    @outline
    def list_rows(
        frame: Longs, a: Arguments, strip: Strip, view: Longs, image: int, top: int, space: Floats
    ) -> Taps:
        """Return the taps of the block at row `top`, compacting its rows if the strip is sparse."""
        bounds, weights = pointer_to(np.int64, space + a.rows_start), space + a.row_weights_start
        addresses, listed = bounds + (ROWS + 1), 0
        pairs = (a.width + 1) >> 1
        u = v = compact = pointer_to(sample, space + a.compact_start)
        bounds[0] = 0
        for row in range(ROWS):
            low, count = find_taps(view, top + row, weights + listed, 1 << 30)
            next_low = find_taps(view, top + row + 1, weights, 0)[0] if strip.runs else 0
            for at in range(low, low + count):
                source = find_row(frame, image, at)
                if strip.runs:
                    ahead = find_row(frame, image, at + 1 if at + 1 < low + count else next_low)
                    y = compact + listed * planes * a.compact_pitch
                    gather(y, source[0], ahead[0], strip, a.width * first)
                    if second and (at == low or at % 2 == 0):
                        u, v = y + a.compact_pitch, y + 2 * a.compact_pitch
                        gather_chroma(u, source[1], ahead[1], strip, pairs * second)
                        if third:
                            gather_chroma(v, source[2], ahead[2], strip, pairs * third)
                    source = (y, u, v)
                addresses[3 * listed] = address_of(source[0])
                addresses[3 * listed + 1] = address_of(source[1])
                addresses[3 * listed + 2] = address_of(source[2])
                listed += 1
            bounds[row + 1] = listed
        return Taps(bounds, addresses, weights)

    return list_rows


def _gatherer(build: Build, unit: int) -> Any:
    """Return a function that compacts one row of a plane that has `unit` samples per unit."""
    taps = build.filter.most_taps or 1
    longest = taps // 2 + 1 if build.format.subsampled else taps
    chunk = 1 << (longest * unit - 1).bit_length()
    size = np.dtype(build.dtype).itemsize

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


def down_filter(build: Build) -> Any:
    fmt, planes, lanes, side = build.format, len(build.matrix.rows), build.chunk, LANES[build.isa]
    sample, size = np.dtype(build.dtype).type, np.dtype(build.dtype).itemsize
    read, first = pixel_io.reader(fmt, lanes), fmt.row_samples
    transform = transformer(build.matrix, fmt, FORMATS["RGB"], build.isa)
    lead, line, shift = PREFETCH_BYTES // size, 64 // size, int(fmt.layout == PLANAR)
    has_chroma_plane = fmt.layout in (SEMIPLANAR, PLANAR)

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
                y = pointer_to(sample, taps.addresses[3 * tap])
                u = pointer_to(sample, taps.addresses[3 * tap + 1])
                v = pointer_to(sample, taps.addresses[3 * tap + 2])
                for at in range(0, lanes * first, line):
                    prefetch(y + ((x * first + lead) + at))
                if has_chroma_plane:
                    prefetch(u + ((x >> shift) + lead))
                    if shift:
                        prefetch(v + ((x >> shift) + lead))
                acc = add_tap(transform(read((y, u, v), x, count)), taps.weights[tap], acc)
            store_rows(filtered + row * lanes, ROWS * lanes, acc)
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
