"""This module builds kernel.py with the products on the matrix unit.

Tiling: the micro-kernel takes 32 Winograd tiles by 32 channels. The forward transform splits its
results as it writes them, so a plane of the transformed inputs has one piece of 32 channels.
"""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.lanes import first_lanes
from opkernels._backends.cpu.shuffles import joined
from opkernels._backends.cpu.simd import ZERO, Vector, load_rows, store_rows
from opkernels._backends.cpu.target import TILE_ROW_BYTES, TILE_ROWS
from opkernels._backends.cpu.tiles import claim_tiles, release_tiles
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.tile_formats import SIDE, Format
from opkernels._kernels.conv.cpu.tile_product import (
    Rows,
    clear_sums,
    load_sums,
    microkernel_on_tiles,
    splitter,
    store_sums,
)
from opkernels.conv_winograd.cpu import kernel, transform
from opkernels.conv_winograd.cpu.abi import Arguments, StridedView


def winograd(pieces: int) -> Callable[..., None]:
    @inline
    def across(
        a: Arguments, lines: Floats, columns: int,
        inputs: Floats, tiles: int, done: int, channels: int,
    ) -> None:  # fmt: skip
        src = StridedView(lines, LINE, a.lines_pitch, a.x.outputs * LINE)
        plane = inputs + done // SIDE * pieces * a.block_tiles * LINE
        dst = StridedView(plane, a.inputs_pitch, a.x.inputs * a.inputs_pitch, LINE)
        second = columns * LINE if channels > LINE else 0
        call(a.x.forward, src, dst, a.y.inputs, tiles, second, channels, a.block_tiles * SIDE)

    return kernel.winograd(across)


def forward(inputs: int, pieces: int) -> Callable[..., None]:
    """Return a routine like `transform.forward`, which takes up to 32 channels and splits them.

    In `src`, the channels from 16 on lie `second` floats after the others.
    """
    formula, split = transform.forward_formula(inputs), splitter(pieces)

    @rowwise
    def write(
        low: Vector, high: Vector, i: int, dst: Floats, step: int, channels: int, piece_pitch: int
    ) -> None:
        values = joined(low, high)
        if channels < SIDE:
            values = first_lanes(values, channels, ZERO)
        store_rows(pointer_to(np.uint16, dst + i * step), piece_pitch, split(values))

    def apply(
        src: StridedView, dst: StridedView, outer: int, inner: int,
        second: int, channels: int, piece_pitch: int,
    ) -> None:  # fmt: skip
        for i in range(outer):
            for j in range(inner):
                source = src.data + (i * src.outer + j * src.inner)
                target = dst.data + (i * dst.outer + j * dst.inner)
                low = formula(load_rows(source, src.step, inputs, LINE))
                high = formula(load_rows(source + second, src.step, inputs, LINE))
                write(low, high, rows(inputs), target, dst.step, channels, piece_pitch)

    return apply


def multiplier(form: Format, emulated: bool) -> Callable[..., None]:
    step, pieces = microkernel_on_tiles(form), form.pieces
    step_bytes, term_lines = form.step_bytes, form.term_lines

    def multiply(
        a: Arguments, inputs: Floats, weights: Floats, acc_buf: Floats,
        tiles: int, sheet: int, channels: int, done: int,
    ) -> None:  # fmt: skip
        points, plane = a.y.inputs * a.x.inputs, a.block_tiles * TILE_ROW_BYTES
        steps, turns = (channels + SIDE - 1) // SIDE, (tiles + SIDE - 1) // SIDE
        # The turns share the prefetching of the next weights, which often miss the cache.
        lines, unit = (term_lines - 1) // turns + 1, claim_tiles(emulated)
        for point in range(points):
            for panel in range(sheet):
                own = (panel * points + point) * a.point_pitch
                following = point + 1 if point + 1 < points else sheet * points
                if panel + 1 < sheet:
                    following = (panel + 1) * points + point
                packed = pointer_to(np.uint8, weights + own)
                ahead = pointer_to(np.uint8, weights + following * a.point_pitch)
                for first in range(0, tiles, SIDE):
                    upper = pointer_to(np.uint8, inputs + (point * a.inputs_pitch + first * LINE))
                    lower, has_lower = upper + TILE_ROWS * TILE_ROW_BYTES, first + TILE_ROWS < tiles
                    at = Rows(upper, lower, TILE_ROW_BYTES, plane, has_lower, True)
                    sums = acc_buf + ((panel * points + point) * a.acc_pitch + first * SIDE)
                    if done:
                        load_sums(unit, at, sums)
                    else:
                        clear_sums(unit)
                    for k in range(steps):
                        offset = k * pieces * plane
                        ahead = step(unit, at, offset, packed + k * step_bytes, ahead, lines)
                    store_sums(unit, at, sums)
        release_tiles(unit)

    return multiply
