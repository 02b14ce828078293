"""Warp on the CPU: locate, gather, convert colour, interpolate, normalise and write.

Tiling: a task computes a tile of ROWS by COLUMNS result pixels, so that a rotated source stays in
the cache. A step computes one register of pixels of a row.

Contract: `words` holds the packed source frame, then the addresses of the result and of the
problem's three keyword inputs. Offsets within a source image fit in 32 bits. Nothing outside its
rows is read.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, on_stack, pointer_to, rows, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.shuffles import deinterleave, interleave
from opkernels._backends.cpu.simd import (
    Vector,
    at_most,
    load,
    load_every,
    load_part,
    splat,
    store_every,
    store_part,
)
from opkernels._backends.cpu.target import LANES
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.rows import prefetch_ahead, row_finder
from opkernels._kernels.warp.cpu.launcher import COLUMNS, ROWS, Arguments
from opkernels._kernels.warp.cpu.step import stepper
from opkernels._kernels.warp.problem import MATRIX_WORDS, Build


def warper(build: Build, isa: str) -> Callable[..., None]:
    lanes, channels, slices, storage = (
        LANES[isa],
        build.channels,
        build.slices,
        build.result.storage,
    )
    find_row, step = row_finder(build.conversion.dtype.numpy.type), stepper(build, isa)
    find_point, write = _point_finder(build, lanes), _writer(build, isa)
    transparent, depth = build.border == "transparent", channels * slices

    @rowwise
    def plane_start(frame: Longs, plane: int, image: int, skip: int) -> Any:
        return find_row(frame, plane, image, 0) + skip

    @rowwise
    def fill(channel: int, a: Arguments, background: Any, count: int) -> Vector:
        if transparent:
            return convert(load_every(background + channel, depth, lanes, count), np.float32)
        return splat(a.levels[8 + channel], lanes)

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        band, left = task // a.across, task % a.across * COLUMNS
        image, top = band // a.down, band % a.down * ROWS
        area, own = a.height * a.width, image * a.own_coordinates
        dst = pointer_to(storage, words[FRAME_WORDS]) + image * area * depth
        background = pointer_to(storage, words[FRAME_WORDS + 3]) + image * area * depth
        matrix = pointer_to(np.float32, words[FRAME_WORDS + 1]) + own * MATRIX_WORDS
        pitches, size = (words[4], words[7], words[10]), (a.source_height, a.source_width)
        ramp = on_stack(np.float32, lanes)
        for lane in range(lanes):
            ramp[lane] = lane
        for skip in range(0, depth, channels):
            planes = plane_start(words, rows(3), image * a.own_source, skip)
            for y in range(top, min(top + ROWS, a.height)):
                for x in range(left, min(left + COLUMNS, a.width), lanes):
                    at, count = y * a.width + x, a.width - x
                    point = find_point(words, a, own * area + at, y, x, ramp)
                    fills = fill(rows(channels), a, background + (at * depth + skip), count)
                    colour = step(planes, pitches, size, matrix, a.levels, point, fills)
                    write(dst + skip, area, at, colour, count)

    return run_task


def _point_finder(build: Build, lanes: int) -> Any:
    both = 2 * lanes

    def of_result(words: Longs, a: Arguments, at: int, y: int, x: int, ramp: Floats) -> Any:
        columns = at_most(load(ramp, lanes) + np.float32(x), np.float32(a.width - 1))
        return splat(np.float32(y), lanes), columns

    def from_map(words: Longs, a: Arguments, at: int, y: int, x: int, ramp: Floats) -> Any:
        start = pointer_to(np.float32, words[FRAME_WORDS + 1]) + 2 * at
        prefetch_ahead(start, 4 * both, 8 * a.width)
        columns, lines = deinterleave(load_part(start, both, 2 * (a.width - x)), 2)
        return lines, columns

    def from_two_maps(words: Longs, a: Arguments, at: int, y: int, x: int, ramp: Floats) -> Any:
        columns = pointer_to(np.float32, words[FRAME_WORDS + 1]) + at
        lines = pointer_to(np.float32, words[FRAME_WORDS + 2]) + at
        prefetch_ahead((lines, columns), 4 * lanes, 4 * a.width)
        return load_part(lines, lanes, a.width - x), load_part(columns, lanes, a.width - x)

    return inline({"map": from_map, "two_maps": from_two_maps}.get(build.coordinates, of_result))


def _writer(build: Build, isa: str) -> Any:
    narrow, channels, depth = (
        narrowing(isa, build.result),
        build.channels,
        build.channels * build.slices,
    )
    channels_first = build.channels_first

    @rowwise
    def narrowed(values: Vector) -> Vector:
        return narrow(values)

    @rowwise
    def store_channel(
        values: Vector, channel: int, dst: Any, area: int, at: int, count: int
    ) -> None:
        if channels_first:
            store_part(dst + (channel * area + at), values, count)
        else:
            store_every(dst + (at * depth + channel), depth, values, count)

    def apart(dst: Any, area: int, at: int, colour: Any, count: int) -> None:
        store_channel(narrowed(colour), rows(channels), dst, area, at, count)

    def together(dst: Any, area: int, at: int, colour: Any, count: int) -> None:
        store_part(dst + at * channels, interleave(narrowed(colour)), count * channels)

    return inline(apart if channels_first or build.slices > 1 else together)
