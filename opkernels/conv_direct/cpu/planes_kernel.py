"""This kernel computes a direct convolution on the CPU, with a pixel in each SIMD lane.

Tiling: the register tile is `height` output channels by `width` pixels of a row. Each step
broadcasts one weight of each channel against one vector of a planar, zero-padded patch, so no lane
is empty, however few the channels. Staging removes a stride by giving each phase its own band.
With one output channel there is nothing to share a load with, so the tile of `columns` is several
rows by one vector instead. Each row that it loads serves a whole column of taps.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, and
writes all of `dst`. Lanes past a row's end accumulate whatever the workspace holds, and are
discarded.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.simd import ZERO, Vector, load_rows, splat
from opkernels._kernels.conv.cpu.abi import Buffers, View
from opkernels._kernels.conv.cpu.patch import Region, find_region, stage_patch, write_region
from opkernels._kernels.conv.cpu.product import microkernel_over_pixels, repeated, row_pointers
from opkernels.conv_direct.cpu.abi import CHUNK, ROWS, Planes
from opkernels.conv_direct.cpu.accumulators import sliding_sum, store_or_add


def planes(height: int, width: int) -> Callable[..., None]:
    accumulate = microkernel_over_pixels(height, width)

    @inline
    def add_chunk(
        a: Planes, at: Region, patch: Floats, offsets: Longs, steps: int, first: bool,
        weights: Floats, panel_pitch: int, panels: int, acc_buf: Floats,
    ) -> None:  # fmt: skip
        row, lines, length = rows(height), at.lines, at.columns
        if a.flat:
            lines, length = 1, (lines - 1) * a.blocks.row_pitch + length
        for y in range(lines):
            for x in range(0, length, width):
                inputs = patch + (y * a.blocks.row_pitch + x)
                for panel in range(panels):
                    own = row_pointers(row, weights + panel * panel_pitch, 1)
                    acc = accumulate(repeated(row, splat(ZERO, width)), own, offsets, inputs, steps)
                    stored = acc_buf + (panel * height * a.acc_pitch + y * a.acc_row_pitch + x)
                    store_or_add(a.layer, acc, row, stored, a.acc_pitch, first)

    return _in_blocks(add_chunk, height, CHUNK)


def columns(taps: int, width: int) -> Callable[..., None]:
    """Return the kernel for windows `taps` high, whose taps are listed column by column."""
    add_column, span = sliding_sum(ROWS, taps, 1), ROWS + taps - 1

    @rowwise
    def weight(tap: int, first: Floats) -> Vector:
        return splat(first[tap], width)

    @inline
    def add_chunk(
        a: Planes, at: Region, patch: Floats, offsets: Longs, steps: int, first: bool,
        weights: Floats, panel_pitch: int, panels: int, acc_buf: Floats,
    ) -> None:  # fmt: skip
        row, pitch = rows(ROWS), a.blocks.row_pitch
        for y in range(0, at.lines, ROWS):
            for x in range(0, at.columns, width):
                acc, corner = repeated(row, splat(ZERO, width)), patch + (y * pitch + x)
                for k in range(0, steps, taps):
                    inputs = load_rows(corner + offsets[k], pitch, span, width)
                    acc = add_column(acc, inputs, weight(rows(taps), weights + k))
                stored = acc_buf + (y * a.acc_row_pitch + x)
                store_or_add(a.layer, acc, row, stored, a.acc_row_pitch, first)

    return _in_blocks(add_chunk, 1, CHUNK // taps * taps)


def _in_blocks(add_chunk: Any, height: int, chunk: int) -> Callable[..., None]:
    def run_task(io: Buffers, a: Planes, task: int, thread: int) -> None:
        layer, b = a.layer, a.blocks
        task, panel_block = divmod(task, a.panel_blocks)
        block, group_block = divmod(task, a.group_blocks)
        region, first_group = find_region(layer, b, block), group_block * a.block_groups
        groups = min(a.block_groups, layer.channels_in // layer.group_in - first_group)
        first_panel, taps = panel_block * a.block_panels, layer.taps_y * layer.taps_x
        panels = min(a.block_panels, a.panels - first_panel)
        outs = min(panels * height, layer.group_out - first_panel * height)
        patch, panel_pitch = io.workspace + thread * a.share, layer.group_in * taps * height
        acc_buf = patch + a.acc_buf_start

        channel = 0
        while channel < layer.group_in:
            slab, first = min(a.slab, layer.group_in - channel), first_group * layer.group_in
            stage_patch(io, layer, b, region, patch, 4, first + channel, groups * slab)
            for g in range(groups):
                weights = a.weights + ((first_group + g) * a.panels + first_panel) * panel_pitch
                own = acc_buf + g * outs * a.acc_pitch
                for done in range(0, slab * taps, chunk):
                    before = channel * taps + done
                    add_chunk(
                        a, region, patch + g * slab * b.pitch, a.offsets + done,
                        min(chunk, slab * taps - done), before == 0,
                        weights + before * height, panel_pitch, panels, own,
                    )  # fmt: skip
            channel += slab
        first_out = first_group * layer.group_out + first_panel * height
        view = View(acc_buf, a.acc_row_pitch, a.acc_pitch)
        write_region(io, layer, region, view, 0, first_out, groups * outs)

    return run_task
