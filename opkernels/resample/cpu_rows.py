"""The first step of resampling on the CPU: reading source rows, and summing them as floats."""

from typing import Any

import numpy as np

from opkernels.image import cpu_pixels
from opkernels.image.cpu_matrix import transformer
from opkernels.image.formats import FORMATS, PLANAR, SEMIPLANAR
from opkernels.resample.cpu import Arguments, Build
from opkernels.resample.cpu_taps import Strip
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.numbers import convert
from opkernels.runtime.cpu.simd import Vector, fma, load, prefetch, splat, store
from opkernels.runtime.cpu.target import LANES

UNROLL = 8


def row_summer(build: Build) -> Any:
    fmt, plain, planes = build.format, build.plain, len(build.matrix.rows)
    sample, size = np.dtype(build.dtype).type, np.dtype(build.dtype).itemsize
    lanes, shift, line_samples = 4 * LANES[build.isa] // size, int(fmt.subsampled), 64 // size
    find_row, read = cpu_pixels.row_finder(fmt, sample), cpu_pixels.reader(fmt, lanes)
    transform = transformer(build.matrix, fmt, FORMATS["RGB"], build.isa)
    # The samples of a pixel in the first plane; then of a unit in the second, and in the third.
    first, (second, third) = (
        fmt.row_samples,
        {SEMIPLANAR: (2, 0), PLANAR: (1, 1)}.get(fmt.layout, (0, 0)),
    )
    gather = _gatherer(4 if plain else 1 << ((first << shift) - 1).bit_length(), line_samples)
    gather_chroma = _gatherer(max(second, 1), line_samples)

    @inline
    def sum_rows(
        frame: Longs, a: Arguments, strip: Strip, image: int, top: int, count: int, stride: int,
        space: Floats, line: Floats,
    ) -> None:  # fmt: skip
        """Set each plane of `line` to the weighted sum of the strip in `count` rows from `top`.

        The rows `stride` further down are fetched for the next call.
        """
        depth, weights = a.depth if plain else 1, space + a.row_weights_at
        units, pairs = (strip.pixels + shift) >> shift, (a.width + 1) >> 1
        y = pointer_to(sample, space + a.compact_at)
        u, v = y + 2 * a.pitch, y + 3 * a.pitch
        for tap in range(count):
            row, ahead = (
                find_row(frame, image, top + tap),
                find_row(frame, image, top + tap + stride),
            )
            start, readable = strip.start * depth, (a.width - strip.start) * depth
            if strip.sparse:
                step = first * depth
                gather(y, row[0], ahead[0], strip.units, units, step << shift, a.width * step)
                if second and (tap == 0 or (top + tap) % 2 == 0):
                    gather_chroma(u, row[1], ahead[1], strip.units, units, second, pairs * second)
                    if third:
                        gather_chroma(v, row[2], ahead[2], strip.units, units, third, pairs * third)
                row, start, readable = (y, u, v), 0, a.pitch
            for x in range(0, strip.pixels * depth, lanes):
                if not strip.sparse:
                    for at in range(0, lanes * first, line_samples):
                        prefetch(ahead[0] + ((start + x) * first + at))
                values = transform(read(row, start + x, min(readable - x, lanes)))
                _accumulate(values, rows(planes), line + x, a.pitch, weights[tap], tap)

    return sum_rows


@rowwise
def _accumulate(
    values: Vector, plane: int, line: Floats, pitch: int, weight: float, tap: int
) -> None:
    at, floats = line + plane * pitch, convert(values, np.float32)
    if tap:
        store(at, fma(floats, splat(weight, values.lanes), load(at, values.lanes)))
    else:
        store(at, floats * weight)


def _gatherer(chunk: int, line_samples: int) -> Any:
    @inline
    def gather(
        dst: Any, src: Any, ahead: Any, units: Longs, count: int, step: int, end: int
    ) -> None:
        """Copy units of `step` samples together, from a row of `end` samples.

        They go in whole chunks where the row has room: the excess is overwritten by the next.
        """
        quick = count if step <= chunk else 0
        while quick and units[quick - 1] * step + chunk > end:
            quick -= 1
        quick -= quick % UNROLL
        for group in range(0, quick, UNROLL):
            for i in range(UNROLL):
                store(dst + (group + i) * step, load(src + units[group + i] * step, chunk))
        for k in range(quick, count):
            for i in range(min(step, end - units[k] * step)):
                dst[k * step + i] = src[units[k] * step + i]
        for at in range(units[0] * step, units[count - 1] * step + 1, line_samples):
            prefetch(ahead + at)

    return gather
