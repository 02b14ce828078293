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
    """A strip is a run of tiles in one row of a phase, located by its first output."""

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
        image_tiles = a.y.phases * a.y.tiles * a.x.phases * a.x.tiles
        tiles = min(a.block_tiles, a.layer.batch * image_tiles - first_tile)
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
    row, left = divmod(row, a.x.phases)
    image, row = divmod(row, a.y.tiles)
    image, top = divmod(image, a.y.phases)
    top += row * a.y.outputs * a.layer.box_step_y
    left += column * a.x.outputs * a.layer.box_step_x
    return Strip(image, top, left, min(most, a.x.tiles - column, a.strip_tiles))


@inline
def _count(length: int, step: int) -> int:
    """Return how many pixels that lie `step` apart are in a run of `length`."""
    return max(length if step == 1 else (length + step - 1) // step, 0)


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
        step_y, step_x = layer.box_step_y, layer.box_step_x
        first, last = _count(-left, step_x), min(_count(layer.width - left, step_x), columns)
        inside = 0 <= top < layer.height - (a.y.inputs - 1) * step_y and first < last
        while done < slab:
            channels = min(a.strip_channels, slab - done)
            units, begin, end = (channels + word * LINE - 1) // (word * LINE), 0, columns
            if a.in_place and inside and not with_nans:
                begin, end, pitch = first, last, layer.src_pixel_stride
                pixel = (strip.image * layer.height + top) * layer.width + left + begin * step_x
                start = io.src + (pixel * pitch + channel + done)
                src = StridedView(start, layer.width * pitch * step_y, pitch * step_x, LINE)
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
                call(layer.stage, io, layer, box, patch, step_y, step_x)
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
    for y in range(box.rows):
        row = box.image * layer.out_height + box.top + y * layer.box_step_y
        for x in range(box.columns):
            pixel = row * layer.out_width + box.left + x * layer.box_step_x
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
        height = min(a.y.outputs, _count(layer.out_height - strip.top, layer.box_step_y))
        inside = min(columns, _count(layer.out_width - strip.left, layer.box_step_x))
        while done < outs and height * inside:  # A short phase's last tile may be empty.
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
