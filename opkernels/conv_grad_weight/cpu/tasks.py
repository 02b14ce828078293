"""These helpers locate a task's share of a weight gradient, and the pixels of its blocks."""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import call, inline, pointer_to
from opkernels._kernels.conv.cpu.abi import Box, Buffers, View
from opkernels._kernels.conv.cpu.patch import Region
from opkernels.conv_grad_weight.cpu.abi import Tasks


class Task(NamedTuple):
    first_block: int
    end_block: int
    first_in: int  # among the channels of `Tasks.src`
    ins: int
    first_out: int  # among the gradient's channels
    outs: int
    start: int  # the offset of its first sum in `dst`


@inline
def find_task(t: Tasks, task: int) -> Task:
    task, out_block = divmod(task, t.out_blocks)
    task, slab = divmod(task, t.slabs)
    task, plane = divmod(task, t.planes)
    split, group = divmod(task, t.groups)
    c, out, block = slab * t.slab, out_block * t.block_outs, split * t.split_blocks
    first_in = plane * (t.src.channels_in // t.planes) + group * t.ins + c
    first_out, end = group * t.outs + out, min(block + t.split_blocks, t.pixel_blocks)
    start = split * t.weights + first_out * t.out_step + plane * t.plane_step + c * t.in_step
    ins, outs = min(t.slab, t.ins - c), min(t.block_outs, t.outs - out)
    return Task(block, end, first_in, ins, first_out, outs, start)


@inline
def list_pixels(t: Tasks, at: Region, offsets: Longs) -> int:
    """List where the window of each of a block's pixels starts, and return their count."""
    b, count = t.blocks, 0
    for n in range(at.images):
        for y in range(at.lines):
            row = n * b.image_pitch + y * b.y.stride * b.row_pitch
            for x in range(at.columns):
                offsets[count + x] = row + x * b.x.stride * t.column_pitch
            count += at.columns
    return count


@inline
def stage_gradients(
    io: Buffers, t: Tasks, at: Region, channel: int, count: int, dst: Any, pitch: int, step: int
) -> None:
    """Stage `count` channels of a block's gradients. `pitch` is a view's, and `step` a pixel's."""
    pixels, left = at.lines * at.columns, at.top * t.src.out_width + at.left
    for n in range(at.images):
        view = View(pointer_to(np.float32, dst + n * pixels * step), 0, pitch)
        own = Buffers(io.residual, io.dst, io.workspace, io.residual)
        box = Box(at.image + n, 0, left, 1, pixels, channel, count)
        call(t.gradient.stage, own, t.gradient, box, view, 1, 1)
