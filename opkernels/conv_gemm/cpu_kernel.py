"""Implicit GEMM on the CPU, float32.

Tiling: `height` output pixels by `width` output channels in registers; each step broadcasts one
input of each pixel against one row of packed weights. A task copies its block's input, a slab of
channels at a time, into a zero-padded patch. Every window then has the same shape, so one table
of offsets serves any kernel size, dilation and layout, and the inner loop tests no border.

Contract: arguments as in cpu_abi.py. Reads nothing outside `src` and `residual`, writes each
element of `dst` once, and needs nothing from the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels.conv.cpu_epilogue import finish
from opkernels.conv_gemm.cpu_abi import LINE, SQUARE, Arguments, Buffers
from opkernels.conv_gemm.cpu_patch import find_region, list_pixels, stager
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.shuffles import transpose
from opkernels.runtime.cpu.simd import ZERO, Vector, fma, load, prefetch, splat, store

UNROLL = 4


class Panel(NamedTuple):
    """One tile's width of output channels."""

    channel: int  # the first
    channels: int  # how many exist from there
    constants: int  # where its bias and slopes are
    sums: Floats  # of the block's pixels, between chunks


class Chunk(NamedTuple):
    """The `steps` products that follow the first `done`."""

    patch: Floats
    offsets: Longs
    weights: Floats
    done: int
    steps: int


def implicit_gemm(height: int, width: int, lanes: int, channels_last: bool) -> Callable[..., None]:
    stage, write_planes = stager(lanes, channels_last), _plane_writer(width)
    # With tiles of two heights, nearly any number of pixels is covered without waste.
    tall_tile, short_tile = (_tile(n, width, channels_last) for n in (height, height - 1))

    @inline
    def find_panel(a: Arguments, group: int, index: int, sums: Floats) -> Panel:
        first, constants = index * width, (group * a.panels + index) * width
        return Panel(group * a.group_out + first, a.group_out - first, constants, sums)

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        group, task = divmod(task, a.pixel_blocks * a.panel_blocks)
        if a.weights_dominate:
            panel_block, block = divmod(task, a.pixel_blocks)
        else:
            block, panel_block = divmod(task, a.panel_blocks)
        region, first_panel = find_region(a, block), panel_block * a.block_panels
        panels, depth = min(a.block_panels, a.panels - first_panel), a.group_in * a.taps

        workspace = io.workspace + thread * a.share
        starts, sums = pointer_to(np.int64, workspace), workspace + 4 * a.slots
        pixels = list_pixels(a, region, channels_last, starts, starts + a.slots)
        tiles = (pixels + height - 1) // height
        tall_tiles = max(pixels - tiles * (height - 1), 0)

        channel = done = 0
        while channel < a.group_in:
            slab, first = min(a.slab, a.group_in - channel), group * a.group_in + channel
            if a.in_place:
                corner = region.image * a.image_pitch + region.top * a.stride_y * a.row_pitch
                patch = io.src + (corner + region.left * a.stride_x * a.column_pitch + first)
            else:
                patch = workspace + a.patch_start
                stage(io.src, a, region, patch, first, slab)
            channel, offsets = channel + slab, a.offsets
            while done < channel * a.taps:
                steps = min(a.chunk, channel * a.taps - done)
                for i in range(panels):
                    panel = find_panel(a, group, first_panel + i, sums + i * a.slots * width)
                    weights = a.weights + (panel.constants * depth + done * width)
                    chunk = Chunk(patch, offsets, weights, done, steps)
                    following = weights + (depth if i + 1 < panels else steps - i * depth) * width
                    for tile in range(tiles):
                        # The first tiles each fetch a share of the weights that come next.
                        ahead = (
                            following + tile * steps * width // UNROLL if tile < UNROLL else weights
                        )
                        pixel = tile * (height - 1) + min(tile, tall_tiles)
                        if tile < tall_tiles:
                            tall_tile(io, a, panel, chunk, starts, pixel, ahead)
                        else:
                            short_tile(io, a, panel, chunk, starts, pixel, ahead)
                offsets, done = offsets + steps, done + steps

        if not channels_last:
            run = region.columns * (region.lines if region.columns == a.out_width else 1)
            for i in range(panels):
                panel = find_panel(a, group, first_panel + i, sums + i * a.slots * width)
                write_planes(io, a, panel, starts + a.slots, pixels, run)

    return run_task


def _tile(height: int, width: int, channels_last: bool) -> Any:
    @inline
    def tile(
        io: Buffers,
        a: Arguments,
        panel: Panel,
        chunk: Chunk,
        starts: Longs,
        pixel: int,
        ahead: Floats,
    ) -> None:
        """Add a chunk's products to the sums from `pixel` on, and finish after the last."""
        row, targets, kept = rows(height), starts + (a.slots + pixel), panel.sums + pixel * width
        last = channels_last and chunk.done + chunk.steps == a.group_in * a.taps
        if last:  # the result's lines arrive while the products run
            for i in range(height):
                for line in range(0, width, LINE):
                    prefetch(io.dst + (targets[i] + panel.channel + line))
        windows, totals = _window(row, chunk.patch, starts + pixel), _same(row, splat(ZERO, width))
        offsets, weights, k = chunk.offsets, chunk.weights, 0
        while k + UNROLL <= chunk.steps:
            for line in range(0, width, LINE):
                prefetch(ahead + (k * (width // UNROLL) + line))
            for u in range(UNROLL):
                totals = _multiply(
                    totals, windows, offsets[k + u], load(weights + (k + u) * width, width)
                )
            k += UNROLL
        while k < chunk.steps:
            totals = _multiply(totals, windows, offsets[k], load(weights + k * width, width))
            k += 1
        if chunk.done:
            totals = _add_kept(totals, row, kept)
        if last:
            bias, slope = (
                load(a.bias + panel.constants, width),
                load(a.slope + panel.constants, width),
            )
            _write_pixel(totals, row, io, a, panel, targets, bias, slope)
        else:
            _keep(totals, row, kept)

    return tile


@rowwise
def _window(row: int, patch: Floats, starts: Longs) -> Floats:
    return patch + starts[row]


@rowwise
def _same(row: int, value: Vector) -> Vector:
    return value


@rowwise
def _multiply(total: Vector, window: Floats, offset: int, weights: Vector) -> Vector:
    return fma(splat(window[offset], total.lanes), weights, total)


@rowwise
def _add_kept(total: Vector, row: int, kept: Floats) -> Vector:
    return total + load(kept + row * total.lanes, total.lanes)


@rowwise
def _keep(total: Vector, row: int, kept: Floats) -> None:
    store(kept + row * total.lanes, total)


@rowwise
def _write_pixel(
    total: Vector, row: int, io: Buffers, a: Arguments, panel: Panel,
    targets: Longs, bias: Vector, slope: Vector,
) -> None:  # fmt: skip
    if targets[row] >= 0:
        at = targets[row] + panel.channel
        finish(total, bias, slope, a.activation, io.residual, io.dst, at, panel.channels)


def _plane_writer(width: int) -> Any:
    @rowwise
    def load_pixel(row: int, sums: Floats) -> Vector:
        return load(sums + row * width, SQUARE)

    @rowwise
    def write_channel(
        total: Vector,
        row: int,
        io: Buffers,
        a: Arguments,
        panel: Panel,
        c: int,
        at: int,
        count: int,
    ) -> None:
        if c + row < panel.channels:
            bias, slope = a.bias[panel.constants + c + row], a.slope[panel.constants + c + row]
            at += (panel.channel + c + row) * a.out_height * a.out_width
            finish(total, bias, slope, a.activation, io.residual, io.dst, at, count)

    @inline
    def write_planes(
        io: Buffers, a: Arguments, panel: Panel, targets: Longs, pixels: int, run: int
    ) -> None:
        """Transpose a panel's sums into NCHW. Each `run` of pixels is contiguous there."""
        row = rows(SQUARE)
        for c in range(0, min(width, panel.channels), SQUARE):
            for line in range(pixels // run):
                for x in range(0, run, SQUARE):
                    pixel = line * run + x
                    square = transpose(load_pixel(row, panel.sums + (pixel * width + c)))
                    write_channel(square, row, io, a, panel, c, targets[pixel], run - x)

    return write_planes
