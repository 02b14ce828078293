"""Implicit GEMM on the CPU, float32.

Tiling: `height` output pixels by `width` output channels in registers; each step broadcasts one
input of each pixel against one row of packed weights. A task copies its block's input, a slab of
channels at a time, into a zero-padded patch. Every window then has the same shape, so one table
of offsets serves any kernel size, dilation and layout, and the inner loop tests no border.

Contract: arguments as in cpu_abi.py. Reads nothing outside `src` and `residual`, writes each
element of `dst` once, and needs nothing from the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels.conv.cpu_epilogue import finish
from opkernels.conv_gemm.cpu_abi import Arguments, Buffers
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels.runtime.cpu.shuffles import transpose
from opkernels.runtime.cpu.simd import Vector, fma, load, prefetch, splat, store

ZERO = np.float32(0)
UNROLL = 4
LINE = 16  # floats
SQUARE = 8  # NCHW results are transposed in squares of this side


def implicit_gemm(height: int, width: int, lanes: int, channels_last: bool) -> Callable[..., None]:
    stage = _stager(lanes, channels_last)
    # With tiles of two heights, nearly any number of pixels is covered without waste.
    tall_tile, short_tile = (_tile(n, width, channels_last) for n in (height, height - 1))
    write_planes = _plane_writer(width)

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        group, task = divmod(task, a.pixel_blocks * a.panel_blocks)
        if a.weights_dominate:
            panel_block, block = divmod(task, a.pixel_blocks)
        else:
            block, panel_block = divmod(task, a.panel_blocks)
        image = block // (a.column_blocks * a.row_blocks) * a.block_images
        top = block // a.column_blocks % a.row_blocks * a.block_rows
        left = block % a.column_blocks * a.block_columns
        images = min(a.block_images, a.batch - image)
        lines = min(a.block_rows, a.out_height - top)
        columns = min(a.block_columns, a.out_width - left)
        first_panel = panel_block * a.block_panels
        panels = min(a.block_panels, a.panels - first_panel)

        workspace = io.workspace + thread * a.share
        starts = pointer_to(np.int64, workspace)  # of each pixel's window in the patch
        targets = starts + a.slots  # of each pixel in dst, or -1
        sums, patch = workspace + 4 * a.slots, workspace + a.patch_start
        plane, channels_out = a.out_height * a.out_width, a.groups * a.group_out
        pixels = 0
        for n in range(images):
            for y in range(lines):
                start = n * a.image_pitch + y * a.stride_y * a.row_pitch
                position = (top + y) * a.out_width + left
                for x in range(columns):
                    starts[pixels] = start + x * a.stride_x * a.column_pitch
                    if channels_last:
                        targets[pixels] = ((image + n) * plane + position + x) * channels_out
                    else:
                        targets[pixels] = (image + n) * plane * channels_out + position + x
                    pixels += 1
        for spare in range(pixels, a.slots):
            starts[spare], targets[spare] = 0, -1
        tiles = (pixels + height - 1) // height
        tall_tiles = max(pixels - tiles * (height - 1), 0)

        depth = a.group_in * a.taps
        channel = done = 0
        while channel < a.group_in:
            slab = min(a.slab, a.group_in - channel)
            first = group * a.group_in + channel
            if a.in_place:
                corner = top * a.stride_y * a.row_pitch + left * a.stride_x * a.column_pitch
                patch = io.src + (image * a.image_pitch + corner + first)
            else:
                for n in range(images):
                    stage(
                        io.src,
                        a,
                        patch + n * a.image_pitch,
                        image + n,
                        first,
                        slab,
                        top,
                        lines,
                        left,
                        columns,
                    )
            channel += slab
            offsets = a.offsets
            while done < channel * a.taps:
                steps = min(a.chunk, channel * a.taps - done)
                for i in range(panels):
                    panel = first_panel + i
                    weights = a.weights + ((group * a.panels + panel) * depth + done) * width
                    following = weights + (depth if i + 1 < panels else steps - i * depth) * width
                    for tile in range(tiles):
                        # The first tiles each fetch a share of the weights that come next.
                        ahead = (
                            following + tile * steps * width // UNROLL if tile < UNROLL else weights
                        )
                        at = tile * (height - 1) + min(tile, tall_tiles)
                        kept = sums + (i * a.slots + at) * width
                        if tile < tall_tiles:
                            tall_tile(
                                io,
                                a,
                                patch,
                                starts + at,
                                targets + at,
                                offsets,
                                weights,
                                ahead,
                                kept,
                                done,
                                steps,
                                group,
                                panel,
                            )
                        else:
                            short_tile(
                                io,
                                a,
                                patch,
                                starts + at,
                                targets + at,
                                offsets,
                                weights,
                                ahead,
                                kept,
                                done,
                                steps,
                                group,
                                panel,
                            )
                offsets = offsets + steps
                done += steps

        if not channels_last:
            run = lines * columns if columns == a.out_width else columns
            for i in range(panels):
                write_planes(
                    io, a, sums + i * a.slots * width, targets, pixels, run, group, first_panel + i
                )

    return run_task


@rowwise
def _window(row: int, patch: Floats, starts: Longs) -> Floats:
    return patch + starts[row]


@rowwise
def _same(row: int, value: Vector) -> Vector:
    return value


@rowwise
def _accumulate(total: Vector, window: Floats, offset: int, weights: Vector) -> Vector:
    return fma(splat(window[offset], total.lanes), weights, total)


@rowwise
def _add_kept(total: Vector, row: int, kept: Floats) -> Vector:
    return total + load(kept + row * total.lanes, total.lanes, total.lanes)


@rowwise
def _keep(total: Vector, row: int, kept: Floats) -> None:
    store(kept + row * total.lanes, total, total.lanes)


@rowwise
def _write_pixel(
    total: Vector, row: int, targets: Longs, channel: int, count: int,
    bias: Vector, slope: Vector, io: Buffers, a: Arguments,
) -> None:  # fmt: skip
    if targets[row] >= 0:
        finish(total, bias, slope, a.activation, io.residual, io.dst, targets[row] + channel, count)


def _tile(height: int, width: int, channels_last: bool) -> Any:
    @inline
    def tile(
        io: Buffers, a: Arguments, patch: Floats, starts: Longs, targets: Longs, offsets: Longs,
        weights: Floats, ahead: Floats, kept: Floats, done: int, steps: int, group: int, panel: int,
    ) -> None:  # fmt: skip
        """Add `steps` products to the `done` that are `kept`, and finish after the last."""
        row = rows(height)
        windows = _window(row, patch, starts)
        totals = _same(row, splat(ZERO, width))
        k = 0
        while k + UNROLL <= steps:
            for line in range((width + LINE - 1) // LINE):
                prefetch(ahead + (k * (width // UNROLL) + line * LINE))
            for u in range(UNROLL):
                w = load(weights + (k + u) * width, width, width)
                totals = _accumulate(totals, windows, offsets[k + u], w)
            k += UNROLL
        while k < steps:
            totals = _accumulate(
                totals, windows, offsets[k], load(weights + k * width, width, width)
            )
            k += 1
        if done:
            totals = _add_kept(totals, row, kept)
        if channels_last and done + steps == a.group_in * a.taps:
            at = (group * a.panels + panel) * width
            bias, slope = load(a.bias + at, width, width), load(a.slope + at, width, width)
            channel, count = group * a.group_out + panel * width, a.group_out - panel * width
            _write_pixel(totals, row, targets, channel, count, bias, slope, io, a)
        else:
            _keep(totals, row, kept)

    return tile


@rowwise
def _load_pixel(row: int, sums: Floats, pitch: int) -> Vector:
    return load(sums + row * pitch, SQUARE, SQUARE)


@rowwise
def _write_channel(
    total: Vector, row: int, channels: int, constant: int, at: int, count: int,
    io: Buffers, a: Arguments,
) -> None:  # fmt: skip
    if row < channels:
        bias, slope = a.bias[constant + row], a.slope[constant + row]
        at += row * a.out_height * a.out_width
        finish(total, bias, slope, a.activation, io.residual, io.dst, at, count)


def _plane_writer(width: int) -> Any:
    @inline
    def write_planes(
        io: Buffers, a: Arguments, sums: Floats, targets: Longs,
        pixels: int, run: int, group: int, panel: int,
    ) -> None:  # fmt: skip
        """Transpose a panel's sums into NCHW. Each `run` of pixels is contiguous there."""
        row = rows(SQUARE)
        channels = min(width, a.group_out - panel * width)
        for c in range(0, channels, SQUARE):
            constant = (group * a.panels + panel) * width + c
            plane = (group * a.group_out + panel * width + c) * a.out_height * a.out_width
            for line in range(pixels // run):
                for x in range(0, run, SQUARE):
                    pixel = line * run + x
                    square = transpose(_load_pixel(row, sums + (pixel * width + c), width))
                    at = plane + targets[pixel]
                    _write_channel(square, row, channels - c, constant, at, run - x, io, a)

    return write_planes


def _stager(lanes: int, channels_last: bool) -> Any:
    """Patch rows are written left to right in whole vectors, each overhanging into the next."""

    @inline
    def clear(dst: Floats, count: int) -> None:
        for i in range(0, count, lanes):
            store(dst + i, splat(ZERO, lanes), lanes)

    @inline
    def copy(dst: Floats, src: Floats, count: int) -> None:
        for i in range(0, count, lanes):
            store(dst + i, load(src + i, lanes, count - i), lanes)

    @inline
    def stage(
        src: Floats, a: Arguments, patch: Floats, image: int, channel: int, slab: int,
        top: int, lines: int, left: int, columns: int,
    ) -> None:  # fmt: skip
        """Copy what one image's block reads of a slab of channels, with zeros for padding."""
        channels, pitch = a.groups * a.group_in, a.column_pitch
        span_y, span_x = (
            (lines - 1) * a.stride_y + a.reach_y,
            (columns - 1) * a.stride_x + a.reach_x,
        )
        for plane in range(1 if channels_last else slab):
            for band_y in range(a.bands_y):
                for j in range(span_y):
                    y = top * a.stride_y - a.pad_top + band_y * a.dilation_y + j
                    line = patch + (
                        plane * a.channel_pitch + band_y * a.band_pitch_y + j * a.row_pitch
                    )
                    for band_x in range(a.bands_x):
                        x = left * a.stride_x - a.pad_left + band_x * a.dilation_x
                        dst = line + band_x * a.band_pitch_x
                        begin = min(max(-x, 0), span_x)
                        end = min(max(a.width - x, begin), span_x) if 0 <= y < a.height else begin
                        clear(dst, begin * pitch)
                        if channels_last:
                            at = ((image * a.height + y) * a.width + x) * channels + channel
                        else:
                            at = ((image * channels + channel + plane) * a.height + y) * a.width + x
                        if not channels_last or pitch == channels:
                            copy(
                                dst + begin * pitch,
                                src + (at + begin * pitch),
                                (end - begin) * pitch,
                            )
                        else:
                            for i in range(begin, end):
                                copy(dst + i * pitch, src + (at + i * channels), slab)
                        clear(dst + end * pitch, (span_x - end) * pitch)

    return stage
