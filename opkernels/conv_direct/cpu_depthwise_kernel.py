"""Depthwise convolution on the CPU, with a channel in each lane.

Tiling: `PIXELS` outputs of a row by one vector of channels in registers. Taps go in runs of `run`
neighbours, and each input that a run needs is loaded once, for all the outputs that read it. Runs
of one tap take any stride and dilation. float32 in NHWC is read and written in place, with a pixel
of zeros standing in for the padding; anything else goes through a patch.

Contract: arguments as in cpu_abi.py. Reads nothing outside `src` and `residual`, and writes all of
`dst`. The order of the sums is that of the taps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels.conv.cpu.abi import Buffers, View
from opkernels.conv.cpu.epilogue import finisher
from opkernels.conv.cpu.patch import find_region, stage_patch, write_region
from opkernels.conv.cpu.product import same
from opkernels.conv_direct.cpu_abi import CHUNK, PIXELS, Depthwise
from opkernels.conv_direct.cpu_sums import keep
from opkernels.runtime.cpu.abi import Floats
from opkernels.runtime.cpu.formula import Term, formula
from opkernels.runtime.cpu.jit import inline, rows, rowwise
from opkernels.runtime.cpu.simd import ZERO, Vector, load, load_rows, splat
from opkernels.runtime.cpu.target import LANES


class Tile(NamedTuple):
    """Where the inputs of a tile's first channel are."""

    corner: Floats  # of the first window, even if that is in the padding
    step: int  # between the inputs of a run
    column: int  # of the corner in the image,
    columns: int  # and between those inputs
    inside: bool  # whether no tap is left or right of the image


def depthwise(isa: str, run: int, stride: int) -> Callable[..., None]:
    """With runs of one tap, `stride` is 1, and the true one is an argument."""
    lanes, finish = LANES[isa], finisher(isa, "float32")
    span, chunk = (PIXELS - 1) * stride + run, CHUNK // run

    @formula
    def add_run(totals: list[Term], inputs: list[Term], weights: list[Term]) -> list[Term]:
        for j, x in enumerate(inputs):
            for i in range(PIXELS):
                if 0 <= j - i * stride < run:
                    totals[i] += x * weights[j - i * stride]
        return totals

    @rowwise
    def load_or_zero(j: int, a: Depthwise, at: Tile, first: Floats, column: int) -> Vector:
        inside = np.uint64(column + j * at.columns) < np.uint64(a.layer.width)
        return load(first + j * at.step if inside else a.zeros, lanes)

    @inline
    def accumulate(a: Depthwise, at: Tile, c: int, weights: Floats, begin: int, end: int) -> Any:
        totals = same(rows(PIXELS), splat(ZERO, lanes))
        for k in range(begin, end):
            first, own = at.corner + (a.runs[2 * k] + c), weights + k * run * lanes
            if at.inside:
                inputs = load_rows(first, at.step, span, lanes)
                totals = add_run(totals, inputs, load_rows(own, lanes, run, lanes))
            else:
                inputs = load_or_zero(rows(span), a, at, first, at.column + a.runs[2 * k + 1])
                totals = add_run(totals, inputs, load_rows(own, lanes, run, lanes))
        return totals

    @rowwise
    def write_pixel(
        total: Vector, i: int, io: Buffers, a: Depthwise, c: int, at: int, pixels: int, bias: Vector
    ) -> None:
        if i < pixels:
            scale = load(a.layer.scale + c, lanes)
            finish(total + bias, scale, io, a.layer, at + i * a.layer.channels_out, lanes)

    def run_task(io: Buffers, a: Depthwise, task: int, thread: int) -> None:
        layer, b, row = a.layer, a.blocks, rows(PIXELS)
        block, channel_block = divmod(task, a.channel_blocks)
        region, first = find_region(layer, b, block), channel_block * a.block_channels
        channels, taps = (
            min(a.block_channels, layer.channels_in - first),
            layer.taps_y * layer.taps_x,
        )
        patch, pixels = io.workspace + thread * a.share, (b.columns + PIXELS - 1) // PIXELS * PIXELS
        sums = View(patch + a.sums_start, pixels * a.block_channels, a.block_channels)
        columns = b.x.stride if run == 1 else 1
        if layer.stage:
            stage_patch(io, layer, b, region, patch, 4, first, channels)

        for y in range(region.lines):
            begin, end, left, corner = 0, taps // run, 0, patch + y * b.y.stride * b.row_pitch
            if not layer.stage:  # skip the rows of taps that are in the padding
                top = (region.top + y) * layer.stride_y - layer.pad_top
                left = region.left * layer.stride_x - layer.pad_left
                begin = max(layer.dilation_y - 1 - top, 0) // layer.dilation_y * a.runs_in_row
                below = (layer.height - top + layer.dilation_y - 1) // layer.dilation_y
                end = min(below * a.runs_in_row, end)
                corner = io.src + (region.image * b.image_pitch + top * b.row_pitch)
                corner = corner + (left * b.pitch + first)
            target = (
                region.image * layer.out_height + region.top + y
            ) * layer.out_width + region.left
            for x in range(0, region.columns, PIXELS):
                column = left + x * b.x.stride
                last = column + (PIXELS - 1) * b.x.stride + (layer.taps_x - 1) * layer.dilation_x
                inside = layer.stage != 0 or (column >= 0 and last < layer.width)
                at = Tile(
                    corner + x * b.x.stride * b.pitch, columns * b.pitch, column, columns, inside
                )
                for c in range(0, channels, lanes):
                    weights, k = a.weights + (first + c) * taps, begin
                    while True:
                        totals = accumulate(a, at, c, weights, k, min(k + chunk, end))
                        if layer.stage:
                            kept = sums.data + (y * sums.row_pitch + x * sums.pitch + c)
                            keep(layer, totals, row, kept, sums.pitch, k == 0)
                        else:
                            out = (target + x) * layer.channels_out + first + c
                            bias = load(layer.bias + (first + c), lanes)
                            write_pixel(
                                totals, row, io, a, first + c, out, region.columns - x, bias
                            )
                        k += chunk
                        if k >= end:
                            break
        if layer.stage:
            write_region(io, layer, region, sums, 0, first, channels)

    return run_task
