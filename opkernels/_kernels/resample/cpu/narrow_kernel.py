"""Resize with two or four taps on the CPU: filter source rows horizontally, and then blend them.

Tiling: a task writes some rows of one result. Each source row that it needs is filtered once, into
a ring of `taps` float32 rows. A horizontal step filters a group of pixels, whose taps are
consecutive source pixels. The few columns where they are not, such as those at the edges, are then
corrected. `direct_resizer` has no ring: it filters and blends all of a float32 result row's sources
in one pass.

Contract: `words` holds the packed source frame, then the addresses of the result and the workspace.
Nothing outside the rows of the source and the result is touched.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import narrowing
from opkernels._backends.cpu.jit import (
    I32,
    I64,
    inline,
    on_stack,
    outline,
    pointer_to,
    rows,
    rowwise,
)
from opkernels._backends.cpu.shuffles import split
from opkernels._backends.cpu.simd import (
    Vector,
    VectorType,
    fma,
    join,
    load,
    pick,
    prefetch_to_l1,
    row_address,
    splat,
    store,
    store_part,
    store_rows,
)
from opkernels._backends.cpu.target import LANES
from opkernels._core.dtypes import DType
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.rows import row_finder
from opkernels._kernels.resample.cpu.narrow import GROUP_LANES, Arguments, pixels_of

PREFETCH_FLOATS = 512


def resizer(dtype: DType, depth: int, taps: int, isa: str) -> Callable[..., None]:
    sample = dtype.numpy.type
    find_row, filter_row, blend = (
        row_finder(sample),
        _row_filter(depth, taps, 1),
        _blender(dtype, taps, isa),
    )

    @rowwise
    def slot_of(tap: int, ring: Floats, pitch: int, needed: Longs) -> Floats:
        return ring + needed[tap] % taps * pitch

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        ring = pointer_to(np.float32, words[FRAME_WORDS + 1]) + thread * taps * a.pitch
        held, length = on_stack(np.int64, taps), a.out_width * depth
        for slot in range(taps):
            held[slot] = -1
        for y in range(top, min(top + a.task_rows, a.out_height)):
            needed = a.rows + y * taps
            for tap in range(taps):
                row = needed[tap]
                if held[row % taps] != row:
                    held[row % taps] = row
                    filter_row(
                        a, ring + row % taps * a.pitch, (find_row(words, 0, image, row),), ring
                    )
            dst = pointer_to(sample, words[FRAME_WORDS]) + (image * a.out_height + y) * length
            blend(dst, slot_of(rows(taps), ring, a.pitch, needed), a.row_weights + y * taps, length)

    return run_task


def direct_resizer(dtype: DType, depth: int, taps: int, isa: str) -> Callable[..., None]:
    find_row, filter_rows = row_finder(np.float32), _row_filter(depth, taps, taps)

    @rowwise
    def source(tap: int, words: Longs, image: int, needed: Longs) -> Floats:
        return find_row(words, 0, image, needed[tap])

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        dst = pointer_to(np.float32, words[FRAME_WORDS])
        for y in range(top, min(top + a.task_rows, a.out_height)):
            target = dst + (image * a.out_height + y) * a.out_width * depth
            sources = source(rows(taps), words, image, a.rows + y * taps)
            filter_rows(a, target, sources, a.row_weights + y * taps)

    return run_task


def _row_filter(depth: int, taps: int, count: int) -> Any:
    """Return a helper that filters `count` rows, and blends them if they are several."""
    pixels, read = pixels_of(depth), _tap_loader(depth, taps)
    lanes, prefetches = GROUP_LANES // pixels, count > 1

    @rowwise
    def weight_of(row: int, row_weights: Floats) -> Vector:
        return splat(row_weights[row], GROUP_LANES)

    @rowwise
    def filtered(src: Any, starts: Longs, weights: Any) -> Vector:
        values = read(src, starts)
        if prefetches:
            prefetch_to_l1(src + (starts[0] + PREFETCH_FLOATS))
        total = values[0] * load(weights, GROUP_LANES)
        for tap in range(1, taps):
            total = fma(values[tap], load(weights + tap * GROUP_LANES, GROUP_LANES), total)
        return total

    @rowwise
    def filtered_sample(src: Any, a: Arguments, x: int, channel: int) -> Any:
        total = np.float32(0)
        for tap in range(x * taps, (x + 1) * taps):
            total += np.float32(src[a.columns[tap] * depth + channel]) * a.column_weights[tap]
        return total

    @inline
    def blended(values: Any, weights: Any) -> Any:
        total = values[0] * weights[0] if count > 1 else values[0]
        for row in range(1, count):
            total = total + values[row] * weights[row]
        return total

    @outline
    def filter_rows(a: Arguments, dst: Floats, sources: Any, row_weights: Floats) -> None:
        shares = weight_of(rows(count), row_weights)
        for group in range(a.groups):
            weights, out = a.weights + group * taps * GROUP_LANES, dst + group * pixels * depth
            total = blended(filtered(sources, a.starts + group * pixels, weights), shares)
            if depth == 3:  # The next pixel overwrites the spare lane.
                store_rows(out, depth, split(total, lanes))
            else:
                store(out, total)
        for i in range(a.irregular_count):
            x = a.irregular[i]
            for channel in range(depth):
                samples = filtered_sample(sources, a, x, channel)
                dst[x * depth + channel] = blended(samples, row_weights)

    return filter_rows


def _tap_loader(depth: int, taps: int) -> Any:
    """Return a helper that gives each tap of a group's pixels, as float32.

    A load fills a pixel's lanes, and so holds several taps of integers. No shuffle crosses pieces.
    """
    pixels, words = pixels_of(depth), ir.VectorType(I32, GROUP_LANES)
    result = types.UniTuple(VectorType(types.float32, GROUP_LANES), taps)

    @intrinsic
    def read(_: Any, src: Any, starts: Any) -> Any:
        ratio = 32 // src.dtype.bitwidth
        samples, count = GROUP_LANES // pixels * ratio, GROUP_LANES * ratio

        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            kind, vectors = ir.VectorType(args[0].type.pointee, samples), []
            firsts = [b.gep(args[0], [b.load(b.gep(args[1], [I64(i)]))]) for i in range(pixels)]
            for tap in range(taps):
                places = (
                    row_address(b, first, I64(depth), tap - tap % ratio, kind) for first in firsts
                )
                x = join(b, [b.load(place, align=1) for place in places])
                if ratio > 1:
                    skip = tap % ratio * depth
                    order = (i - i % samples + skip + i % samples // ratio for i in range(count))
                    x = pick(
                        b,
                        x,
                        x.type(None),
                        (count if i % ratio else at for i, at in enumerate(order)),
                    )
                    x = b.sitofp(b.bitcast(x, words), context.get_value_type(result.dtype))
                vectors.append(x)
            return context.make_tuple(b, result, vectors)

        return result(src, starts), emit

    return read


def _blender(dtype: DType, taps: int, isa: str) -> Any:
    lanes = LANES[isa] * 4 // dtype.itemsize
    narrow = narrowing(isa, dtype, in_range=taps == 2)

    @rowwise
    def weight_of(tap: int, weights: Floats) -> Any:
        return splat(weights[tap], lanes)

    @inline
    def blended(sources: Any, weights: Any, i: int) -> Any:
        total = load(sources[0] + i, lanes) * weights[0]
        for tap in range(1, taps):
            total = fma(load(sources[tap] + i, lanes), weights[tap], total)
        return narrow(total)

    @outline
    def blend(dst: Any, sources: Any, row_weights: Floats, length: int) -> None:
        weights, whole = weight_of(rows(taps), row_weights), length - length % lanes
        for i in range(0, whole, lanes):
            store(dst + i, blended(sources, weights, i))
        store_part(dst + whole, blended(sources, weights, whole), length - whole)

    return blend
