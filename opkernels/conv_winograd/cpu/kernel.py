"""Winograd convolution on the CPU.

Tiling: a task is a block of tiles by some panels of output channels. For each slab of input
channels it transforms the tiles, strip by strip, and multiplies each point's inputs by that point's
weights, `height` tiles by `width` channels in registers. After the last slab it transforms the
sums back, a sheet of panels at a time, while they are still in the cache.

Contract: arguments as in abi.py. Reads nothing outside `src` and `residual`, writes all of
`dst`, and needs nothing from the workspace's earlier contents. Only the slab shapes the order of
the sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to, rows
from opkernels._backends.cpu.simd import ZERO, prefetch, splat, store, store_rows
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, View
from opkernels._kernels.conv.cpu.product import UNROLL, add_kept, over_channels, same, spaced
from opkernels._kernels.conv.cpu.repair import all_finite
from opkernels.conv_winograd.cpu.abi import Arguments, StridedView


class Strip(NamedTuple):
    """Tiles side by side, and their first output."""

    image: int
    top: int
    left: int
    tiles: int


def winograd(height: int, width: int) -> Callable[..., None]:
    multiply, transform_back = _multiplier(height, width), _back_transformer(width)

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        group, task = divmod(task, a.tile_blocks * a.panel_blocks)
        if a.weights_dominate:
            panel_block, block = divmod(task, a.tile_blocks)
        else:
            block, panel_block = divmod(task, a.panel_blocks)
        first_tile, first_panel = block * a.block_tiles, panel_block * a.block_panels
        tiles = min(a.block_tiles, a.layer.batch * a.y.tiles * a.x.tiles - first_tile)
        panels = min(a.block_panels, a.panels - first_panel)
        depth, points = a.layer.group_in, a.y.inputs * a.x.inputs
        workspace, panel_pitch = io.workspace + thread * a.share, points * depth * width

        channel = 0
        while channel < depth:
            slab, tile = min(a.slab, depth - channel), 0
            while tile < tiles:
                strip = _find_strip(a, first_tile + tile, tiles - tile)
                _transform(io, a, workspace, strip, tile, group * depth + channel, slab)
                tile += strip.tiles
            panel = 0
            while panel < panels:
                sheet, first = min(a.sheet, panels - panel), first_panel + panel
                weights = a.weights + ((group * a.panels + first) * panel_pitch + channel * width)
                kept = panel if slab < depth else 0  # sums that wait for another slab need a place
                sums = workspace + (a.sums_start + kept * points * a.sums_pitch)
                multiply(a, workspace + a.inputs_start, weights, sums, tiles, sheet, slab, channel)
                out, tile = first * width, 0
                outs = min(sheet * width, a.layer.group_out - out)
                while channel + slab == depth and tile < tiles:
                    strip = _find_strip(a, first_tile + tile, tiles - tile)
                    first_out = group * a.layer.group_out + out
                    transform_back(io, a, workspace, strip, sums + tile * width, first_out, outs)
                    tile += strip.tiles
                panel += sheet
            channel += slab

    return run_task


@inline
def _find_strip(a: Arguments, tile: int, most: int) -> Strip:
    row, column = divmod(tile, a.x.tiles)
    image, row = divmod(row, a.y.tiles)
    tiles = min(most, a.x.tiles - column, a.strip_tiles)
    return Strip(image, row * a.y.outputs, column * a.x.outputs, tiles)


@inline
def _transform(
    io: Buffers, a: Arguments, workspace: Floats, strip: Strip, tile: int, channel: int, slab: int
) -> None:
    """Down first: neighbouring tiles overlap, and share that pass."""
    layer, lines, done = a.layer, workspace + a.lines_start, 0
    top, left = strip.top - layer.pad_top, strip.left - layer.pad_left
    columns = (strip.tiles - 1) * a.x.outputs + a.x.inputs
    while done < slab:
        channels = min(a.strip_channels, slab - done)
        units, begin, end = (channels + LINE - 1) // LINE, 0, columns
        if a.in_place and 0 <= top <= layer.height - a.y.inputs and -columns < left < layer.width:
            begin, end, pitch = max(-left, 0), min(layer.width - left, columns), layer.channels_in
            pixel = (strip.image * layer.height + top) * layer.width + left + begin
            src = StridedView(
                io.src + (pixel * pitch + channel + done), layer.width * pitch, pitch, LINE
            )
            for spare in range(columns - (end - begin)):
                at = (spare if spare < begin else spare + end - begin) * LINE
                for row in range(a.y.inputs):
                    for unit in range(units):
                        line = lines + (row * a.lines_pitch + unit * columns * LINE)
                        store(line + at, splat(ZERO, LINE))
        else:
            box = Box(strip.image, top, left, a.y.inputs, columns, channel + done, channels)
            src = StridedView(workspace, a.lines_pitch, units * LINE, LINE)
            call(layer.stage, io, layer, box, View(workspace, src.step, src.outer), 1, 1)
        dst = StridedView(lines + begin * LINE, a.lines_pitch, LINE, columns * LINE)
        call(a.y.forward, src, dst, end - begin, units)
        for unit in range(units):
            src = StridedView(
                lines + unit * columns * LINE, LINE, a.lines_pitch, a.x.outputs * LINE
            )
            at = a.inputs_start + (done + unit * LINE) * a.block_tiles + tile * LINE
            dst = StridedView(workspace + at, a.inputs_pitch, a.x.inputs * a.inputs_pitch, LINE)
            call(a.x.forward, src, dst, a.y.inputs, strip.tiles)
        done += channels


def _multiplier(height: int, width: int) -> Any:
    accumulate = over_channels(width, fetched=2)

    def of_height(height: int) -> Any:
        @inline
        def tile(
            a: Arguments, inputs: Floats, weights: Floats, sums: Floats,
            steps: int, done: int, ahead: Floats, pace: int,
        ) -> None:  # fmt: skip
            row = rows(height)
            zeros, windows = same(row, splat(ZERO, width)), spaced(row, inputs, LINE)
            totals = accumulate(zeros, windows, a.offsets, weights, steps, ahead, pace)
            if done:
                totals = add_kept(totals, row, sums, width)
            store_rows(sums, width, totals)

        return tile

    # With three heights, nearly any number of tiles is covered without waste.
    tall, middle, short = (of_height(height - less) for less in range(3))

    @inline
    def multiply(
        a: Arguments, inputs: Floats, weights: Floats, sums: Floats,
        tiles: int, sheet: int, steps: int, done: int,
    ) -> None:  # fmt: skip
        points, point_pitch = a.y.inputs * a.x.inputs, a.layer.group_in * width
        runs = (tiles + height - 1) // height
        least, longer = divmod(tiles, runs)
        # The runs share the fetching of the next weights, which often come from memory.
        pace = (UNROLL * width + runs - 1) // runs
        for point in range(points):
            for panel in range(sheet):
                own = weights + (panel * points + point) * point_pitch
                if panel + 1 < sheet:
                    ahead = own + points * point_pitch
                else:
                    following = point + 1 if point + 1 < points else sheet * points
                    ahead = weights + following * point_pitch
                x = inputs + point * a.inputs_pitch
                y = sums + (panel * points + point) * a.sums_pitch
                for run in range(runs):
                    count = least + (run < longer)
                    if count == height:
                        tall(a, x, own, y, steps, done, ahead, pace)
                    elif count == height - 1:
                        middle(a, x, own, y, steps, done, ahead, pace)
                    else:
                        count = height - 2
                        short(a, x, own, y, steps, done, ahead, pace)
                    x, y = x + count * LINE, y + count * width
                    ahead = ahead + steps // UNROLL * pace

    return multiply


@inline
def _prefetch(io: Buffers, a: Arguments, box: Box) -> None:
    """The lines of a box of the NHWC result, which then arrive while it is transformed."""
    layer = a.layer
    for y in range(box.top, box.top + box.rows):
        for x in range(box.left, box.left + box.columns):
            pixel = (box.image * layer.out_height + y) * layer.out_width + x
            first = (pixel * layer.channels_out + box.channel) * a.result_bytes
            for line in range(0, box.channels * a.result_bytes, 4 * LINE):
                prefetch(pointer_to(np.uint8, io.dst) + (first + line))


def _back_transformer(width: int) -> Any:
    @inline
    def transform_back(
        io: Buffers, a: Arguments, workspace: Floats, strip: Strip,
        sums: Floats, channel: int, outs: int,
    ) -> None:  # fmt: skip
        layer, lines, done = a.layer, workspace + a.lines_start, 0
        columns, panel_pitch = strip.tiles * a.x.outputs, a.y.inputs * a.x.inputs * a.sums_pitch
        height = min(a.y.outputs, layer.out_height - strip.top)
        inside = min(columns, layer.out_width - strip.left)
        while done < outs:
            channels = min(a.strip_channels, outs - done)
            pitch = (channels + LINE - 1) // LINE * LINE
            box = Box(strip.image, strip.top, strip.left, height, inside, channel + done, channels)
            if a.result_bytes:
                _prefetch(io, a, box)
            for c in range(0, channels, LINE):
                panel, lane = divmod(done + c, width)
                first = sums + (panel * panel_pitch + lane)
                src = StridedView(first, a.sums_pitch, a.x.inputs * a.sums_pitch, width)
                dst = StridedView(lines, LINE, a.lines_pitch, a.x.outputs * LINE)
                call(a.x.inverse, src, dst, a.y.inputs, strip.tiles)
                src = StridedView(lines, a.lines_pitch, 0, LINE)
                call(
                    a.y.inverse,
                    src,
                    StridedView(workspace + c, inside * pitch, 0, pitch),
                    1,
                    inside,
                )
            view = View(workspace, inside * pitch, pitch)
            if a.repair.everything or not all_finite(workspace, height * inside * pitch):
                call(a.repair.routine, io, layer, a.repair, box, view)
            call(layer.write, io, layer, box, view)
            done += channels

    return transform_back
