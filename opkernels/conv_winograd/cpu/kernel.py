"""This kernel computes a Winograd convolution on the CPU.

Tiling: a task is a block of tiles by some panels of output channels. For each slab of input
channels, it transforms the tiles strip by strip, and multiplies each point's inputs by that point's
weights. A panel is `width` channels. After the last slab, the task inverse-transforms the
accumulators a few panels (a sheet) at a time, while they are still cached.
At its first result that is not finite, it starts again, and then treats NaNs as missing.py says.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents. Only the slab size affects
the order of accumulation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to
from opkernels._backends.cpu.simd import ZERO, prefetch, splat, store
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, View
from opkernels._kernels.conv.cpu.patch import split_task
from opkernels._kernels.conv.cpu.repair import all_finite
from opkernels.conv_winograd.cpu.abi import Arguments, StridedView
from opkernels.conv_winograd.cpu.missing import clear_nans, masks_of, restore_nans


class Strip(NamedTuple):
    """A strip is a run of tiles in one row, located by its first output."""

    image: int
    top: int
    left: int
    tiles: int


def winograd(across: Any, staged: DType = FLOAT32) -> Callable[..., None]:
    """Return the kernel, for on_vectors.py or on_tiles.py.

    `across` is the horizontal pass of the forward transform, which writes the operands of the
    `multiply` routine.
    """
    transform = _transformer(across, 4 // staged.itemsize)
    inverse_transform = _inverse_transformer(staged.is_float)

    @inline
    def attempt(io: Buffers, a: Arguments, task: int, thread: int, with_nans: bool) -> bool:
        """Run a task, and return False if that needs another attempt `with_nans`."""
        group, block, panel_block = split_task(
            task, a.tile_blocks, a.panel_blocks, a.weights_dominate
        )
        first_tile, first_panel = block * a.block_tiles, panel_block * a.block_panels
        tiles = min(a.block_tiles, a.layer.batch * a.y.tiles * a.x.tiles - first_tile)
        panels = min(a.block_panels, a.panels - first_panel)
        depth, points = a.layer.group_in, a.y.inputs * a.x.inputs
        workspace, panel_pitch = io.workspace + thread * a.share, points * a.point_pitch

        for tile in range(tiles if with_nans else 0):
            masks_of(a, workspace)[tile] = 0

        channel = 0
        while channel < depth:
            slab, tile = min(a.slab, depth - channel), 0
            while tile < tiles:
                strip = _find_strip(a, first_tile + tile, tiles - tile)
                transform(io, a, workspace, strip, tile, group * depth + channel, slab, with_nans)
                tile += strip.tiles
            panel = 0
            while panel < panels:
                sheet, first = min(a.sheet, panels - panel), first_panel + panel
                weights = a.weights + (group * a.panels + first) * panel_pitch
                weights = weights + channel * a.channel_pitch
                # With several slabs, each panel keeps its own accumulators from one slab to the
                # next.
                slot = panel if slab < depth else 0
                acc_buf = workspace + (a.acc_buf_start + slot * points * a.acc_pitch)
                inputs = workspace + a.inputs_start
                call(a.multiply, a, inputs, weights, acc_buf, tiles, sheet, slab, channel)
                out, tile = first * a.width, 0
                outs = min(sheet * a.width, a.layer.group_out - out)
                while channel + slab == depth and tile < tiles:
                    strip = _find_strip(a, first_tile + tile, tiles - tile)
                    first_out = group * a.layer.group_out + out
                    if not inverse_transform(
                        io, a, workspace, strip, tile, acc_buf, first_out, outs, with_nans
                    ):
                        return False
                    tile += strip.tiles
                panel += sheet
            channel += slab
        return True

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        with_nans = False
        while not attempt(io, a, task, thread, with_nans):
            with_nans = True

    return run_task


@inline
def _find_strip(a: Arguments, tile: int, most: int) -> Strip:
    row, column = divmod(tile, a.x.tiles)
    image, row = divmod(row, a.y.tiles)
    tiles = min(most, a.x.tiles - column, a.strip_tiles)
    return Strip(image, row * a.y.outputs, column * a.x.outputs, tiles)


def _transformer(across: Any, word: int) -> Any:
    @inline
    def transform(
        io: Buffers, a: Arguments, workspace: Floats, strip: Strip,
        tile: int, channel: int, slab: int, with_nans: bool,
    ) -> None:  # fmt: skip
        """Transform a strip's inputs, vertically first, since overlapping tiles share that pass."""
        layer, lines, done = a.layer, workspace + a.lines_start, 0
        top, left = strip.top - layer.pad_top, strip.left - layer.pad_left
        columns = (strip.tiles - 1) * a.x.outputs + a.x.inputs
        while done < slab:
            channels = min(a.strip_channels, slab - done)
            units, begin, end = (channels + word * LINE - 1) // (word * LINE), 0, columns
            inside = 0 <= top <= layer.height - a.y.inputs and -columns < left < layer.width
            if a.in_place and inside and not with_nans:
                begin, end = max(-left, 0), min(layer.width - left, columns)
                pitch = layer.src_pixel_stride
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
                patch = View(workspace, word * src.step, word * src.outer)
                call(layer.stage, io, layer, box, patch, 1, 1)
                if with_nans:
                    clear_nans(a, workspace, tile, strip.tiles, channels)
            dst = StridedView(lines + begin * LINE, a.lines_pitch, LINE, columns * LINE)
            call(a.y.forward, src, dst, end - begin, units)
            inputs = workspace + (a.inputs_start + tile * LINE)
            across(a, lines, columns, inputs, strip.tiles, done, channels)
            done += channels

    return transform


@inline
def _prefetch(io: Buffers, a: Arguments, box: Box) -> None:
    """Prefetch a box of the NHWC result, so that it arrives during the inverse transform."""
    layer = a.layer
    for y in range(box.top, box.top + box.rows):
        for x in range(box.left, box.left + box.columns):
            pixel = (box.image * layer.out_height + y) * layer.out_width + x
            first = (pixel * layer.out_pixel_stride + box.channel) * a.result_bytes
            for line in range(0, box.channels * a.result_bytes, 4 * LINE):
                prefetch(pointer_to(np.uint8, io.dst) + (first + line))


def _inverse_transformer(is_float: bool) -> Any:
    @inline
    def inverse_transform(
        io: Buffers, a: Arguments, workspace: Floats, strip: Strip, tile: int,
        acc_buf: Floats, channel: int, outs: int, with_nans: bool,
    ) -> bool:  # fmt: skip
        layer, lines, done = a.layer, workspace + a.lines_start, 0
        columns, panel_pitch = strip.tiles * a.x.outputs, a.y.inputs * a.x.inputs * a.acc_pitch
        height = min(a.y.outputs, layer.out_height - strip.top)
        inside = min(columns, layer.out_width - strip.left)
        while done < outs:
            channels = min(a.strip_channels, outs - done)
            pitch = (channels + LINE - 1) // LINE * LINE
            box = Box(strip.image, strip.top, strip.left, height, inside, channel + done, channels)
            if a.result_bytes:
                _prefetch(io, a, box)
            for c in range(0, channels, LINE):
                panel, lane = divmod(done + c, a.width)
                first = acc_buf + (panel * panel_pitch + tile * a.width + lane)
                src = StridedView(first, a.acc_pitch, a.x.inputs * a.acc_pitch, a.width)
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
            if is_float and (
                a.repair.recompute_all or not all_finite(workspace, height * inside * pitch)
            ):
                if not (with_nans or a.repair.recompute_all):
                    return False
                call(a.repair.routine, io, layer, a.repair, box, view)
            if with_nans:
                restore_nans(a, workspace, tile, box, view)
            call(layer.write, io, layer, box, view)
            done += channels
        return True

    return inverse_transform
