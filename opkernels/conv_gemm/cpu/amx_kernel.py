"""This kernel computes a convolution as an implicit GEMM on the CPU's matrix unit.

Tiling: a task stages all the channels of a block's input once, already split into pieces. In that
patch, neighbouring outputs have neighbouring windows, so a tile is any 16 consecutive positions,
and those that fall in the halo are thrown away. For each panel of 32 output channels, the
micro-kernel sweeps the block two tiles at a time. Between its steps, the vector units apply the
epilogue to the two tiles before.

uint8 weights are shifted into int8. If any shift is not zero, a first panel of ones sums each
window, and the epilogue adds that sum times the shift.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Floats, Longs
from opkernels._backends.cpu.jit import inline, on_stack, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import Vector, load, prefetch, store
from opkernels._backends.cpu.target import TILE_ROW_BYTES, TILE_ROWS
from opkernels._backends.cpu.tiles import Tile, claim_tiles, release_tiles
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Buffers, View
from opkernels._kernels.conv.cpu.epilogue import accumulator_type, make_epilogue
from opkernels._kernels.conv.cpu.patch import (
    Region,
    find_region,
    split_task,
    stage_patch,
    write_region,
)
from opkernels._kernels.conv.cpu.product import add_stored, plus, target
from opkernels._kernels.conv.cpu.tile_formats import SIDE, Format
from opkernels._kernels.conv.cpu.tile_product import (
    Rows,
    clear_sums,
    microkernel_on_tiles,
    store_sums,
)
from opkernels.conv_gemm.cpu.abi import AmxArguments

TOGETHER = 4  # So many pixels share the branches of the epilogue.
_SUMS = SIDE * SIDE


class Block(NamedTuple):
    """These tables locate the tiles and the pixels of a task's block."""

    patch: Bytes
    tiles: int
    starts: Longs  # of each tile in the patch
    ends: Longs  # for each tile, the number of pixels up to its last
    places: Longs  # of each pixel among the sums of its two tiles
    targets: Longs  # of each pixel in the NHWC result


class Chunk(NamedTuple):
    """A chunk is a run of one panel's steps, which is accumulated in tiles."""

    offsets: Longs
    weights: Bytes
    steps: int
    channel: int  # the panel's first
    channels: int  # from there to the end of the group
    acc_buf: Floats  # holds each pixel's sums between chunks
    first: bool
    finishes: bool  # whether the epilogue follows


def implicit_gemm(
    isa: str, dtype: DType, form: Format, build: tuple[Activation, ...], emulated: bool
) -> Callable[..., None]:
    sweep, step_bytes = _sweeper(isa, dtype, form, build), form.step_bytes

    def run_task(io: Buffers, a: AmxArguments, task: int, thread: int) -> None:
        layer, b = a.layer, a.blocks
        group, number, panel_block = split_task(
            task, a.pixel_blocks, a.panel_blocks, a.weights_dominate
        )
        region, first_panel = find_region(layer, b, number), panel_block * a.block_panels
        workspace = io.workspace + thread * a.share
        if layer.stage:
            patch, channel = workspace + a.patch_start, group * layer.group_in
            stage_patch(io, layer, b, region, patch, TILE_ROW_BYTES, channel, layer.group_in)
            block = _list_pixels(a, region, pointer_to(np.uint8, patch), 0, workspace)
        else:
            source = pointer_to(np.uint8, io.src) + group * a.steps * TILE_ROW_BYTES
            block = _list_pixels(a, region, source, region.left, workspace)

        end_panel = min(first_panel + a.block_panels, a.panels)
        tiles = claim_tiles(emulated)
        for panel in range(first_panel - bool(a.shifts), end_panel):
            weights = a.weights + (group * a.panels + panel) * a.steps * step_bytes
            acc_buf, outs = workspace + a.acc_buf_start, layer.group_out - panel * SIDE
            channel, is_ones, done = (group + 1) * layer.group_out - outs, panel < first_panel, 0
            if is_ones:
                weights, acc_buf, outs = a.ones, workspace + a.window_sums_start, 1
            while done < a.steps:
                steps = min(a.chunk, a.steps - done)
                finishes = done + steps == a.steps and not is_ones
                offsets, packed = a.offsets + done, weights + done * step_bytes
                chunk = Chunk(offsets, packed, steps, channel, outs, acc_buf, done == 0, finishes)
                sweep(io, a, tiles, block, chunk, workspace + a.window_sums_start)
                done += steps
            if layer.write and not is_ones:
                view = View(acc_buf, region.columns * SIDE, SIDE)
                image = region.lines * view.row_pitch
                write_region(io, layer, region, view, image, channel, min(SIDE, outs))
        release_tiles(tiles)

    return run_task


@inline
def _list_pixels(a: AmxArguments, at: Region, patch: Bytes, first: int, tables: Floats) -> Block:
    """Cover a block's pixels with tiles. `first` is the position of the first in the patch."""
    layer, b, starts = a.layer, a.blocks, pointer_to(np.int64, tables)
    ends, places, targets = starts + a.slots, starts + 2 * a.slots, starts + 3 * a.slots
    pixels, tile, start = 0, -1, -TILE_ROWS
    run, stride = load(a.counting, TILE_ROWS), layer.out_pixel_stride
    for n in range(at.images):
        for y in range(at.lines):
            row = first + n * b.image_pitch + y * b.row_pitch
            target = ((at.image + n) * layer.out_height + at.top + y) * layer.out_width + at.left
            x = 0
            while x < at.columns:
                if row + x >= start + TILE_ROWS:
                    tile, start = tile + 1, min(row + x, a.last_start)
                    starts[tile] = start * a.pitch
                # Whole vectors of entries are written, and the next run overwrites the excess.
                place = tile % 2 * TILE_ROWS + row + x - start
                store(places + pixels, run * SIDE + place * SIDE)
                store(targets + pixels, run * stride + (target + x) * stride)
                count = min(at.columns, start + TILE_ROWS - row) - x
                x, pixels = x + count, pixels + count
                ends[tile] = pixels
    for spare in range(SIDE):  # Prefetching runs on into the next panel.
        targets[pixels + spare] = targets[spare] + SIDE
    return Block(patch, tile + 1, starts, ends, places, targets)


def _sweeper(isa: str, dtype: DType, form: Format, build: tuple[Activation, ...]) -> Any:
    kind, step = accumulator_type(dtype), microkernel_on_tiles(form)
    step_bytes, term_lines = form.step_bytes, form.term_lines
    wide, narrow = (_drainer(isa, dtype, build, lanes) for lanes in (SIDE, TILE_ROWS))

    @outline
    def sweep(
        io: Buffers, a: AmxArguments, tiles: Tile, block: Block, chunk: Chunk, window_sums: Floats
    ) -> None:
        """Add a chunk's products to one panel's sums, for all the pixels of a block."""
        sums, turns = on_stack(kind, _SUMS), (block.tiles + 1) // 2
        # The turns share the prefetching of the next chunk's weights.
        ahead, lines = chunk.weights + chunk.steps * step_bytes, (term_lines - 1) // turns + 1
        share, drained, stored = ((SIDE - 1) // (TOGETHER * chunk.steps) + 1) * TOGETHER, 0, 0
        for turn in range(turns + 1):  # The last turn only drains.
            upper, lower = min(2 * turn, block.tiles - 1), min(2 * turn + 1, block.tiles - 1)
            at = Rows(
                block.patch + block.starts[upper], block.patch + block.starts[lower],
                a.pitch, a.piece_pitch, lower > upper, chunk.channels > TILE_ROWS,
            )  # fmt: skip
            clear_sums(tiles)
            for k in range(chunk.steps if turn < turns else 1):
                end = stored
                if turn < turns:
                    packed = chunk.weights + k * step_bytes
                    ahead = step(tiles, at, chunk.offsets[k], packed, ahead, lines)
                    end = min(drained + share, stored)
                if at.has_right:
                    wide(io, a, block, chunk, sums, window_sums, drained, end)
                else:
                    narrow(io, a, block, chunk, sums, window_sums, drained, end)
                drained = end
            if turn < turns:
                store_sums(tiles, at, sums)
                stored = block.ends[lower]

    return sweep


def _drainer(isa: str, dtype: DType, build: tuple[Activation, ...], lanes: int) -> Any:
    kind, storage, quantised = accumulator_type(dtype), dtype.storage, not dtype.is_float
    epilogue, line = make_epilogue(isa, dtype, build, may_flush=True), 64 // dtype.itemsize

    @rowwise
    def pixel_at(row: int, first: int, end: int) -> int:
        return min(first + row, end - 1)  # Repeating the last pixel does no harm.

    @rowwise
    def fetch(pixel: int, block: Block, sums: Any) -> Vector:
        return load(sums + block.places[pixel], lanes)

    @rowwise
    def add_shifts(total: Vector, pixel: int, shifts: Vector, window_sums: Any) -> Vector:
        return total + shifts * window_sums[pixel * SIDE]

    @rowwise
    def keep(total: Vector, pixel: int, acc_buf: Any) -> None:
        store(acc_buf + pixel * SIDE, total)

    @rowwise
    def fetch_ahead(pixel: int, block: Block, array: Any) -> None:
        for at in range(0, lanes, line):
            prefetch(array + (block.targets[pixel + SIDE] + at))

    @inline
    def drain(
        io: Buffers, a: AmxArguments, block: Block, chunk: Chunk,
        sums: Any, window_sums: Floats, begin: int, end: int,
    ) -> None:  # fmt: skip
        """Move these pixels' sums to the accumulator buffer, or through the epilogue."""
        layer, c, acc_buf = a.layer, chunk.channel, pointer_to(kind, chunk.acc_buf)
        for first in range(begin, end, TOGETHER):
            pixels = pixel_at(rows(TOGETHER), first, end)
            total = fetch(pixels, block, sums)
            if not chunk.first:
                total = add_stored(total, pixels, acc_buf, SIDE)
            if quantised and chunk.finishes and a.shifts:
                shifts = load(pointer_to(kind, a.shifts) + c, lanes)
                total = add_shifts(total, pixels, shifts, pointer_to(kind, window_sums))
            if layer.write or not chunk.finishes:
                keep(total, pixels, acc_buf)
                continue
            fetch_ahead(pixels, block, pointer_to(storage, io.dst) + c)
            if io.residual:
                fetch_ahead(pixels, block, pointer_to(storage, io.residual) + c)
            total = plus(total, load(pointer_to(kind, layer.bias) + c, lanes))
            scale, at = load(layer.scale + c, lanes), target(pixels, block.targets, c)
            epilogue(total, scale, io, layer, at, chunk.channels)

    return drain
