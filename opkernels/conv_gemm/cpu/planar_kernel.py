"""This kernel computes a 1×1 NCHW convolution, whose source is already the GEMM's B matrix.

Tiling: the register tile is `height` output channels by `width` pixels, so nothing is transposed. A
task copies `width` pixels of a chunk of channels into a patch, and multiplies the patch by each of
its panels of weights. An image's last few pixels get narrower tiles.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import ZERO, Vector, prefetch, splat, store, store_rows
from opkernels._backends.cpu.target import LANES
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.epilogue import make_epilogue
from opkernels._kernels.conv.cpu.product import add_stored, microkernel_over_patch, repeated
from opkernels.conv_gemm.cpu.abi import PlanarArguments


class Sweep(NamedTuple):
    """A sweep multiplies one patch by all of a task's panels."""

    patch: Floats
    weights: Floats
    steps: int
    first: bool
    last: bool
    channel: int  # the first output channel
    channels: int
    at: int  # the first pixel's offset in channel 0 of the result
    pixels: int
    following: Any  # a byte pointer to the next patch's first channel in the source, to prefetch


def pointwise(
    height: int, width: int, isa: str, dtype: DType, build: tuple[Activation, ...]
) -> Callable[..., None]:
    lanes, itemsize = LANES[isa], dtype.itemsize
    stage = _stager(width, lanes)
    wide, narrow = (_sweeper(height, n, width + LINE, isa, dtype, build) for n in (width, lanes))

    def run_task(io: Buffers, a: PlanarArguments, task: int, thread: int) -> None:
        layer, area = a.layer, a.layer.out_height * a.layer.out_width
        task, pixel_block = divmod(task, a.pixel_blocks)
        task, panel_block = divmod(task, a.panel_blocks)
        image, group = divmod(task, layer.channels_in // layer.group_in)
        out, patch = panel_block * a.block_panels * height, io.workspace + thread * a.share
        outs, depth = min(a.block_panels * height, layer.group_out - out), layer.group_in
        weights = a.weights + (group * a.panels * height + out) * depth

        start = pixel_block * a.block_pixels
        for pixel in range(start, min(start + a.block_pixels, area), width):
            pixels, done = min(width, area - pixel), 0
            few = 2 * pixels <= width
            while done < depth:
                steps = min(a.chunk, depth - done)
                stage(io, layer, image, pixel, pixels, few, group * depth + done, steps, patch)
                last = done + steps == depth
                channel, ahead = (0, pixel + width) if last else (done + steps, pixel)
                following = _source(layer, image, group * depth + channel, ahead) * itemsize
                for x in range(0, pixels if few else 1, lanes):
                    sweep = Sweep(
                        patch + x, weights + done * height, steps, not done, last,
                        group * layer.group_out + out, outs,
                        image * layer.out_pixel_stride * area + pixel + x, pixels - x,
                        pointer_to(np.uint8, io.src) + following,
                    )  # fmt: skip
                    if few:
                        narrow(io, layer, sweep, patch + (a.acc_buf_start + x))
                    else:
                        wide(io, layer, sweep, patch + a.acc_buf_start)
                done += steps

    return run_task


@inline
def _source(layer: Layer, image: int, channel: int, pixel: int) -> int:
    """Return the approximate offset of an output pixel's input, for prefetching."""
    y, x = divmod(pixel, layer.out_width)
    row = (image * layer.channels_in + channel) * layer.height + y * layer.stride_y
    return row * layer.width + x * layer.stride_x


def _stager(width: int, lanes: int) -> Any:
    pitch = width + LINE

    @inline
    def stage(
        io: Buffers, layer: Layer, image: int, pixel: int, pixels: int, few: bool,
        channel: int, channels: int, patch: Floats,
    ) -> None:  # fmt: skip
        (y, x), done = divmod(pixel, layer.out_width), 0
        while done < pixels:
            run = min(pixels - done, layer.out_width - x)
            top, left = y * layer.stride_y - layer.pad_top, x * layer.stride_x - layer.pad_left
            box, view = (
                Box(image, top, left, 1, run, channel, channels),
                View(patch + done, 0, pitch),
            )
            call(layer.stage, io, layer, box, view, layer.stride_y, layer.stride_x)
            y, x, done = y + 1, 0, done + run
        for spare in range(pixels, pixels + 1 if few else width, lanes):
            for c in range(channels):  # A stale denormal in the unused lanes would be slow.
                store(patch + (c * pitch + spare), splat(ZERO, lanes))

    return stage


def _sweeper(
    height: int, width: int, pitch: int, isa: str, dtype: DType, build: tuple[Activation, ...]
) -> Any:
    accumulate, epilogue = (
        microkernel_over_patch(height, width, pitch),
        make_epilogue(isa, dtype, build),
    )
    itemsize, acc_pitch = dtype.itemsize, pitch - LINE

    @rowwise
    def put(total: Vector, row: int, io: Buffers, layer: Layer, s: Sweep, out: int) -> None:
        if out + row < s.channels:
            channel = s.channel + out + row
            at = s.at + channel * layer.out_height * layer.out_width
            epilogue(total + layer.bias[channel], layer.scale[channel], io, layer, at, s.pixels)

    @outline
    def sweep(io: Buffers, layer: Layer, s: Sweep, acc_buf: Floats) -> None:
        row, area = rows(height), layer.out_height * layer.out_width
        for out in range(0, s.channels, height):
            for i in range(height if s.last else 0):
                at = (s.at + (s.channel + out + height + i) * area) * itemsize
                for line in range(0, width * itemsize + 1, 4 * LINE):
                    prefetch(pointer_to(np.uint8, io.dst) + (at + line))
                    if io.residual:
                        prefetch(pointer_to(np.uint8, io.residual) + (at + line))
            # The first tiles each prefetch one cache line of every channel of the next patch.
            weights, line = s.weights + out * layer.group_in, out // height * 4 * LINE
            ahead, pace = s.following + line, layer.height * layer.width * itemsize
            if line > width * itemsize * layer.stride_x:
                ahead, pace = pointer_to(np.uint8, weights + height * layer.group_in), 4 * height
            zeros, stored = repeated(row, splat(ZERO, width)), acc_buf + out * acc_pitch
            acc = accumulate(zeros, weights, s.patch, s.steps, ahead, pace)
            if not s.first:
                acc = add_stored(acc, row, stored, acc_pitch)
            if s.last:
                put(acc, row, io, layer, s, out)
            else:
                store_rows(stored, acc_pitch, acc)

    return sweep
