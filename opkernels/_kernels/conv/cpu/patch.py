"""These helpers locate a task's block of output pixels, stage its input and write its result."""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to
from opkernels._kernels.conv.cpu.abi import Blocks, Box, Buffers, Layer, View


class Region(NamedTuple):
    """A region gives a block's first output along each axis, and then its size along each."""

    image: int
    top: int
    left: int
    images: int
    lines: int
    columns: int


@inline
def split_task(task: int, blocks: int, panel_blocks: int, weights_dominate: int) -> Any:
    """Return a task's group, its block of pixels or of Winograd tiles, and its block of panels."""
    group, task = divmod(task, blocks * panel_blocks)
    if weights_dominate:
        panel_block, block = divmod(task, blocks)
    else:
        block, panel_block = divmod(task, panel_blocks)
    return group, block, panel_block


@inline
def find_region(layer: Layer, b: Blocks, block: int) -> Region:
    image = block // (b.across * b.down) * b.images
    top, left = block // b.across % b.down * b.rows, block % b.across * b.columns
    images, lines = min(b.images, layer.batch - image), min(b.rows, layer.out_height - top)
    return Region(image, top, left, images, lines, min(b.columns, layer.out_width - left))


@inline
def stage_patch(
    io: Buffers, layer: Layer, b: Blocks, at: Region,
    patch: Floats, itemsize: int, channel: int, channels: int,
) -> None:  # fmt: skip
    """Copy `channels` channels of a block's input into the patch, band by band."""
    rows = (at.lines - 1) * b.y.stride + b.y.reach
    columns = (at.columns - 1) * b.x.stride + b.x.reach
    for n in range(at.images):
        for i in range(b.y.number):
            top = at.top * layer.stride_y - layer.pad_top + i * b.y.spacing
            for j in range(b.x.number):
                left = at.left * layer.stride_x - layer.pad_left + j * b.x.spacing
                start = (n * b.image_pitch + i * b.y.pitch + j * b.x.pitch) * itemsize
                data = pointer_to(np.float32, pointer_to(np.uint8, patch) + start)
                box = Box(at.image + n, top, left, rows, columns, channel, channels)
                view = View(data, b.row_pitch, b.pitch)
                call(layer.stage, io, layer, box, view, b.y.step, b.x.step)


@inline
def write_region(
    io: Buffers,
    layer: Layer,
    at: Region,
    acc_buf: View,
    image_pitch: int,
    channel: int,
    channels: int,
) -> None:
    for n in range(at.images):
        box = Box(at.image + n, at.top, at.left, at.lines, at.columns, channel, channels)
        view = View(acc_buf.data + n * image_pitch, acc_buf.row_pitch, acc_buf.pitch)
        call(layer.write, io, layer, box, view)
