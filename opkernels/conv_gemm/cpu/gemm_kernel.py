"""This kernel computes a convolution as an implicit GEMM on the CPU.

Tiling: the register tile is `height` output pixels by `width` output channels. Each step broadcasts
one input of each pixel against one row of packed weights. A task copies its block's input, a slab
of channels at a time, into a zero-padded patch. Every window then has the same shape, so the inner
loop has no border test. Rows of taps that lie in the padding for a whole block are skipped. A
step takes a 32-bit word of the patch: one float32, two int16 or bfloat16, or four bytes.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import call, inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import load, prefetch, splat, store_rows
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Buffers, Layer, View
from opkernels._kernels.conv.cpu.epilogue import accumulator_type, make_epilogue
from opkernels._kernels.conv.cpu.patch import (
    Region,
    find_region,
    split_task,
    stage_patch,
    write_region,
)
from opkernels._kernels.conv.cpu.product import (
    UNROLL,
    add_stored,
    microkernel_over_channels,
    plus,
    repeated,
    target,
)
from opkernels.conv_gemm.cpu.abi import Arguments


class Panel(NamedTuple):
    """A panel is one tile's width of output channels."""

    channel: int  # the first channel
    channels: int  # channels from there to the end of the group
    acc_buf: Floats  # holds the block's accumulators between chunks


class Chunk(NamedTuple):
    """A chunk is a run of steps that is accumulated in registers."""

    patch: Floats
    offsets: Longs
    weights: Floats
    steps: int
    first: int
    finishes: int  # whether the tile applies the epilogue after this chunk


def implicit_gemm() -> Callable[..., None]:
    """Return the kernel. One build serves every tile and dtype, which only `sweeper` knows."""

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        layer, b, width, itemsize = a.layer, a.blocks, a.width, a.itemsize
        group, block, panel_block = split_task(
            task, a.pixel_blocks, a.panel_blocks, a.weights_dominate
        )
        region, first_panel = find_region(layer, b, block), panel_block * a.block_panels
        panels, depth = min(a.block_panels, a.panels - first_panel), a.steps
        first_out, outs = first_panel * width, layer.group_out

        workspace = io.workspace + thread * a.share
        starts, acc_buf = pointer_to(np.int64, workspace), workspace + a.acc_buf_start
        pixels = _list_pixels(a, region, starts, starts + a.slots)
        # Bytes are padded with their zero point, which the bias expects in every sum.
        every_row = itemsize == 1 or layer.border
        first_row, end_row = (0, layer.taps_y) if every_row else _rows_of_taps(layer, region)

        channel = done = 0
        while channel < layer.group_in:
            slab, first = min(a.slab, layer.group_in - channel), group * layer.group_in + channel
            if layer.stage:
                patch = workspace + a.patch_start
                stage_patch(io, layer, b, region, patch, itemsize, first, slab)
            else:
                corner = region.image * b.image_pitch + region.top * b.y.stride * b.row_pitch
                corner += region.left * b.x.stride * b.pitch + first
                patch = pointer_to(np.float32, pointer_to(np.uint8, io.src) + corner * itemsize)
            channel, end = channel + slab, min(done + a.slab_steps, depth)
            offsets = a.offsets + ((a.slab_steps if end == depth else 0) - done)
            in_row = (end - done) // layer.taps_y
            least, most = done + first_row * in_row, done + end_row * in_row
            while done < end:
                size = min(a.chunk, end - done)
                begin, last = min(max(least, done), done + size), done + size == depth
                steps, finishes = max(min(most, done + size) - begin, 0), last and not layer.write
                for i in range(panels):
                    out, stored = first_out + i * width, acc_buf + i * a.slots * a.acc_pitch
                    panel = Panel(group * outs + out, outs - out, stored)
                    weights = a.weights + ((group * a.panels * width + out) * depth + begin * width)
                    chunk = Chunk(
                        patch, offsets + begin, weights, steps, int(not done), int(finishes)
                    )
                    # Prefetch the next panel's chunk, or else the first panel's next chunk.
                    following = weights + (depth if i + 1 < panels else size - i * depth) * width
                    call(a.sweep, io, a, panel, chunk, starts, pixels, following)
                    if last and layer.write:
                        view = View(stored, region.columns * width, width)
                        image, channels = region.lines * view.row_pitch, min(width, panel.channels)
                        write_region(io, layer, region, view, image, panel.channel, channels)
                done += size

    return run_task


@inline
def _rows_of_taps(layer: Layer, at: Region) -> tuple[int, int]:
    """Return the range of tap rows that reach the image from a block. The rest only add zeros."""
    top, dilation = at.top * layer.stride_y - layer.pad_top, layer.dilation_y
    bottom = top + (at.lines - 1) * layer.stride_y
    end = (layer.height - top + dilation - 1) // dilation
    return max(dilation - 1 - bottom, 0) // dilation, min(end, layer.taps_y)


@inline
def _list_pixels(a: Arguments, at: Region, starts: Longs, targets: Longs) -> int:
    """Tabulate each pixel's offset in the patch and in the NHWC result. Return the pixel count."""
    layer, b, pixels = a.layer, a.blocks, 0
    for n in range(at.images):
        for y in range(at.lines):
            start = n * b.image_pitch + y * b.y.stride * b.row_pitch
            target = ((at.image + n) * layer.out_height + at.top + y) * layer.out_width + at.left
            for x in range(at.columns):
                starts[pixels] = start + x * b.x.stride * a.column_pitch
                targets[pixels] = (target + x) * layer.out_pixel_stride
                pixels += 1
    for spare in range(pixels, a.slots):  # The last tile may recompute the last pixel.
        starts[spare], targets[spare] = starts[pixels - 1], targets[pixels - 1]
    return pixels


def sweeper(
    height: int, width: int, isa: str, dtype: DType, build: tuple[Activation, ...], staged: DType
) -> Callable[..., None]:
    """Return the routine for a patch of `staged`. A tile that finishes writes NHWC of `dtype`."""
    factor, kind = staged.storage, accumulator_type(dtype)
    accumulate = microkernel_over_channels(width, isa=isa, dtype=staged)
    epilogue, itemsize = make_epilogue(isa, dtype, build), dtype.itemsize

    @rowwise
    def window(row: int, patch: Any, starts: Longs) -> Any:
        return patch + starts[row]

    def of_height(height: int) -> Any:
        @inline
        def tile(
            io: Buffers, a: Arguments, panel: Panel, chunk: Chunk,
            starts: Longs, stored: Any, ahead: Floats, in_registers: bool,
        ) -> None:  # fmt: skip
            row, weights = rows(height), pointer_to(factor, chunk.weights)
            zeros = repeated(row, splat(kind(0), width))
            windows = window(row, pointer_to(factor, chunk.patch), starts)
            acc = accumulate(zeros, windows, chunk.offsets, weights, chunk.steps, ahead, width)
            if not chunk.first:
                acc = add_stored(acc, row, stored, width)
            if in_registers:
                acc = plus(acc, load(pointer_to(kind, a.layer.bias) + panel.channel, width))
                scale = load(a.layer.scale + panel.channel, width)
                epilogue(
                    acc, scale, io, a.layer, target(row, starts + a.slots, panel.channel), width
                )
            else:
                store_rows(stored, width, acc)

        return tile

    # With tiles of two heights, nearly any number of pixels is covered without waste.
    tall, short = of_height(height), of_height(height - 1)

    def sweep(
        io: Buffers, a: Arguments, panel: Panel, chunk: Chunk,
        starts: Longs, pixels: int, following: Floats,
    ) -> None:  # fmt: skip
        """Add a chunk's products to one panel's accumulators, for all the pixels of a block."""
        tiles, targets, pixel = (pixels + height - 1) // height, starts + a.slots, 0
        in_registers = chunk.finishes != 0 and panel.channels >= width
        for tile in range(tiles):
            count = height if tile < pixels - tiles * (height - 1) else height - 1
            end = min(pixel + count, pixels) if chunk.finishes else pixel
            # Prefetch the result and the residual two tiles ahead, to overlap with the multiplies.
            lead = 2 * height if chunk.finishes else 0
            for i in range(pixel + (lead if tile else 0), min(end + lead, pixels)):
                at = (targets[i] + panel.channel) * itemsize
                for line in range(0, width * itemsize, 4 * LINE):
                    prefetch(pointer_to(np.uint8, io.dst) + (at + line))
                    if io.residual:
                        prefetch(pointer_to(np.uint8, io.residual) + (at + line))
            # The first tiles each prefetch a share of the next weights.
            share = tile * chunk.steps * width // UNROLL
            ahead = following + share if tile < UNROLL else chunk.weights
            stored = pointer_to(kind, panel.acc_buf) + pixel * a.acc_pitch
            if count == height:
                tall(io, a, panel, chunk, starts + pixel, stored, ahead, in_registers)
            else:
                short(io, a, panel, chunk, starts + pixel, stored, ahead, in_registers)
            bias = load(pointer_to(kind, a.layer.bias) + panel.channel, width)
            scale = load(a.layer.scale + panel.channel, width)
            for i in range(pixel, pixel if in_registers else end):
                total = load(stored + (i - pixel) * width, width) + bias
                epilogue(total, scale, io, a.layer, targets[i] + panel.channel, panel.channels)
            pixel += count

    return sweep
