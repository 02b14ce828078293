"""Warp on the CPU: locate, gather, convert colour, interpolate, normalise and write.

Tiling: a task computes a tile of ROWS by COLUMNS result pixels, so that a rotated source stays in
the cache. A step computes one register of pixels of a row. It is located well before it is
sampled, so that its loads do not wait for the arithmetic.

Contract: `words` holds the packed source frame, then the addresses of the result and of the
problem's three keyword inputs. Offsets within a source image fit in 32 bits. Nothing outside its
rows is read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import inline, on_stack, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.shuffles import deinterleave, interleave
from opkernels._backends.cpu.simd import (
    Vector,
    load,
    load_every,
    load_part,
    prefetch,
    splat,
    store,
    store_every,
    store_part,
)
from opkernels._backends.cpu.target import LANES
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.rows import prefetch_ahead, row_finder
from opkernels._kernels.warp.cpu.launcher import COLUMNS, ROWS, Arguments
from opkernels._kernels.warp.cpu.step import FAR, INSIDE, NEAR, Stages
from opkernels._kernels.warp.problem import MATRIX_WORDS, METHODS, Build

ROWS_AHEAD = 2  # how far below a step's taps the source is prefetched
STEPS_AHEAD = 4  # how early a step is located, in a tile that is inside the source


class Row(NamedTuple):
    """This is a row of a tile, with a slot and a case for each of its steps."""

    y: int
    columns: Floats  # each pixel's x
    width: int
    maps: tuple[int, int]  # their addresses
    in_map: int  # the index of its first pixel
    slots: Any
    cases: Longs
    dst: Any
    background: Any


def warper(build: Build, isa: str) -> Callable[..., None]:
    lanes, channels, storage = LANES[isa], build.channels, build.result.storage
    find_row, stages = row_finder(build.conversion.dtype.numpy.type), Stages(build, isa)
    (warp_row, warp_inner_row), is_deep = _row_warpers(build, stages, isa), stages.tester()
    depth, steps, has_matrix = (
        channels * build.slices,
        COLUMNS // lanes + STEPS_AHEAD,
        not build.is_mapped,
    )
    slot_words, room, stride = (
        steps * stages.slot_words,
        steps * lanes,
        1 if build.channels_first else depth,
    )

    @rowwise
    def plane_start(frame: Longs, plane: int, image: int, skip: int) -> Any:
        return find_row(frame, plane, image, 0) + skip

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        band, left = task // a.across, task % a.across * COLUMNS
        image, top = band // a.down, band % a.down * ROWS
        area, own = a.height * a.width, image * a.own_coordinates
        dst = pointer_to(storage, words[FRAME_WORDS]) + image * area * depth
        background = pointer_to(storage, words[FRAME_WORDS + 3]) + image * area * depth
        matrix = pointer_to(np.float32, words[FRAME_WORDS + 1]) + own * MATRIX_WORDS
        pitches, size = (words[4], words[7], words[10]), (a.source_height, a.source_width)
        slots, cases = on_stack(np.int32, slot_words), on_stack(np.int64, steps)
        columns, width = on_stack(np.float32, room), min(COLUMNS, a.width - left)
        for i in range(room):
            columns[i] = np.int32(min(left + i, a.width - 1))
        maps = words[FRAME_WORDS + 1], words[FRAME_WORDS + 2]
        for skip in range(0, depth, channels):
            planes = plane_start(words, rows(3), image * a.own_source, skip)
            scene = planes, pitches, size, matrix, a.levels
            bottom, deep = min(top + ROWS, a.height), has_matrix and width % lanes == 0
            # A matrix keeps lines straight, so a tile is inside the source if its corners are.
            for y in top, bottom - 1:
                for x in 0, COLUMNS - lanes:
                    point = splat(np.float32(y), lanes), load(columns + x, lanes)
                    deep = deep and is_deep(scene, point)
            for y in range(top, bottom):
                at = y * a.width + left
                ends = dst + (at * stride + skip), background + (at * depth + skip)
                row = Row(y, columns, width, maps, own * area + at, slots, cases, ends[0], ends[1])
                if deep:
                    warp_inner_row(scene, row, a)
                else:
                    warp_row(scene, row, a)

    return run_task


def _step_locator(build: Build, stages: Stages, lanes: int, tests: bool) -> Any:
    locate, find_point = stages.locator(tests), _point_finder(build, lanes)
    pixel_bytes = build.conversion.src.planes[0].step * build.conversion.dtype.itemsize
    every, below = min(max(32 // pixel_bytes, 2), lanes), METHODS.index(build.method) + ROWS_AHEAD

    @inline
    def locate_step(scene: Any, row: Row, a: Arguments, x: int, slot: Any) -> int:
        case = locate(scene, slot, find_point(row, x, a.width))
        for lane in range(0, lanes, every):
            prefetch(scene[0][0] + (below * scene[1][0] + slot[lane]))
        return case

    return locate_step


def _row_warpers(build: Build, stages: Stages, isa: str) -> tuple[Any, Any]:
    """Return a helper that warps any row, and one for whole steps that are inside the source."""
    lanes, channels, slot_words = LANES[isa], build.channels, stages.slot_words
    fill_only, anywhere, inside = map(stages.sampler, (FAR, NEAR, INSIDE))
    find_point, write, copy = (
        _point_finder(build, lanes),
        _writer(build, isa),
        _copier(build, lanes),
    )
    transparent, depth, copies = build.border == "transparent", channels * build.slices, bool(copy)
    locate, locate_inside = (_step_locator(build, stages, lanes, tests) for tests in (True, False))
    stride = 1 if build.channels_first else depth

    @rowwise
    def fill(channel: int, a: Arguments, background: Any, count: int) -> Vector:
        if transparent:
            return convert(load_every(background + channel, depth, lanes, count), np.float32)
        return splat(a.levels[8 + channel], lanes)

    @inline
    def sample_inside(scene: Any, row: Row, a: Arguments, x: int, slot: Any) -> None:
        dst = row.dst + x * stride
        if copies:
            copy(dst, scene[0][0], slot)
        else:
            fills = fill(rows(channels), a, row.background + x * depth, lanes)
            write(dst, a.height * a.width, inside(scene, slot, find_point(row, x, 0), fills), lanes)

    @outline
    def warp_inner_row(scene: Any, row: Row, a: Arguments) -> None:
        slot, lead = row.slots, STEPS_AHEAD * slot_words
        for step in range(STEPS_AHEAD):
            locate_inside(scene, row, a, step * lanes, slot + step * slot_words)
        for x in range(0, row.width, lanes):
            locate_inside(scene, row, a, x + STEPS_AHEAD * lanes, slot + lead)
            sample_inside(scene, row, a, x, slot)
            slot = slot + slot_words

    @outline
    def whole_steps(scene: Any, row: Row, a: Arguments, x: int) -> int:
        """Sample from `x` on, and return where a step is partial or is near the source's edge."""
        slot, case = row.slots + x // lanes * slot_words, row.cases + x // lanes
        while x + lanes <= row.width and case[0] != NEAR:
            if case[0] == INSIDE:
                sample_inside(scene, row, a, x, slot)
            else:
                fills = fill(rows(channels), a, row.background + x * depth, lanes)
                colour = fill_only(scene, slot, find_point(row, x, 0), fills)
                write(row.dst + x * stride, a.height * a.width, colour, lanes)
            x, slot, case = x + lanes, slot + slot_words, case + 1
        return x

    @outline
    def warp_row(scene: Any, row: Row, a: Arguments) -> None:
        for step in range(row.width // lanes):
            row.cases[step] = locate(scene, row, a, step * lanes, row.slots + step * slot_words)
        x = 0
        while x < row.width:
            x = whole_steps(scene, row, a, x)
            if x < row.width:
                fills = fill(rows(channels), a, row.background + x * depth, row.width - x)
                colour = anywhere(scene, row.slots, find_point(row, x, 0), fills)
                write(row.dst + x * stride, a.height * a.width, colour, row.width - x)
            x += lanes

    return warp_row, warp_inner_row


def _copier(build: Build, lanes: int) -> Any:
    """Return a helper that copies a step's pixels, if the warp only moves them."""
    if build.method != "nearest" or build.normalises or build.slices > 1 or build.channels == 1:
        return None
    channels = build.channels
    whole = 4 if channels == 3 else channels

    @inline
    def copy(dst: Any, src: Any, offsets: Any) -> None:
        for lane in range(lanes - 1):  # The next pixel overwrites the excess.
            store(dst + lane * channels, load(src + offsets[lane], whole))
        store(dst + (lanes - 1) * channels, load(src + offsets[lanes - 1], channels))

    return copy


def _point_finder(build: Build, lanes: int) -> Any:
    """Return a helper that gives a step's y and x. It prefetches a map `ahead` pixels further."""
    both = 2 * lanes

    def of_result(row: Row, x: int, ahead: int) -> Any:
        return splat(np.float32(row.y), lanes), load(row.columns + x, lanes)

    def from_map(row: Row, x: int, ahead: int) -> Any:
        start = pointer_to(np.float32, row.maps[0]) + 2 * (row.in_map + x)
        prefetch_ahead(start, 4 * both if ahead else 0, 8 * ahead)
        return deinterleave(load_part(start, both, 2 * (row.width - x)), 2)[::-1]

    def from_two_maps(row: Row, x: int, ahead: int) -> Any:
        xs = pointer_to(np.float32, row.maps[0]) + (row.in_map + x)
        ys = pointer_to(np.float32, row.maps[1]) + (row.in_map + x)
        prefetch_ahead((ys, xs), 4 * lanes if ahead else 0, 4 * ahead)
        return load_part(ys, lanes, row.width - x), load_part(xs, lanes, row.width - x)

    return inline({"map": from_map, "two_maps": from_two_maps}.get(build.coordinates, of_result))


def _writer(build: Build, isa: str) -> Any:
    channels, depth, channels_first = (
        build.channels,
        build.channels * build.slices,
        build.channels_first,
    )
    overshoots = build.normalises or build.method == "cubic"
    narrow = narrowing(isa, build.result, in_range=not overshoots)

    @rowwise
    def narrowed(values: Vector) -> Vector:
        return narrow(values)

    @rowwise
    def store_channel(values: Vector, channel: int, dst: Any, area: int, count: int) -> None:
        if channels_first:
            store_part(dst + channel * area, values, count)
        else:
            store_every(dst + channel, depth, values, count)

    def apart(dst: Any, area: int, colour: Any, count: int) -> None:
        store_channel(narrowed(colour), rows(channels), dst, area, count)

    def together(dst: Any, area: int, colour: Any, count: int) -> None:
        store_part(dst, interleave(narrowed(colour)), count * channels)

    return inline(apart if channels_first or build.slices > 1 else together)
