"""These kernels compute a weight gradient on the CPU, as an implicit GEMM over pixels.

Tiling: a task sums one split of the pixels, for a slab of a group's input channels and a block of
its output channels. It stages a block of pixels at a time: their inputs as a patch, and their
gradients as panels. The register tile is `height` weights of a filter by `width` output channels.
In a depthwise layer, each lane has a channel of the patch to itself.

Contract: the arguments are in abi.py, and the gradient is passed as `residual`. `dst` is the result
once for each split, in the accumulator's dtype. `finish` then adds the splits in order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.casts import caster
from opkernels._backends.cpu.jit import call, inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import (
    Vector,
    fma,
    load,
    load_part,
    splat,
    store,
    store_part,
    store_rows,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, View
from opkernels._kernels.conv.cpu.patch import Region, find_region, stage_patch
from opkernels._kernels.conv.cpu.product import add_stored, microkernel_over_channels, repeated
from opkernels.conv_grad_weight.cpu.abi import Arguments, Finish

ADDED_TOGETHER = 32  # splits


def gradient(height: int, width: int, real: DType, mode: str) -> Callable[..., None]:
    """Return the kernel. `mode` is "dense", "depthwise" or "bias"."""
    kind, size, zero = real.storage, real.itemsize, real.storage(0)
    is_dense, has_inputs = mode == "dense", mode != "bias"
    accumulate = microkernel_over_channels(width) if is_dense else _by_lanes(width, has_inputs)

    @rowwise
    def window(row: int, patch: Any, windows: Longs) -> Any:
        return patch + windows[row]

    @outline
    def add_panel(
        windows: Longs, count: int, patch: Any, offsets: Longs, panel: Any, pixels: int, sums: Any
    ) -> None:
        row = rows(height)
        for top in range(0, count, height):
            own, stored = window(row, patch, windows + top), sums + top * width
            acc = repeated(row, splat(zero, width))
            acc = accumulate(acc, own, offsets, panel, pixels, stored, LINE)
            store_rows(stored, width, add_stored(acc, row, stored, width))

    @inline
    def stage_panel(
        io: Buffers, a: Arguments, at: Region, channel: int, count: int, panel: Any
    ) -> None:
        pixels, left = at.lines * at.columns, at.top * a.src.out_width + at.left
        for n in range(at.images):
            view = View(pointer_to(np.float32, panel + n * pixels * width), 0, width)
            own = Buffers(io.residual, io.dst, io.workspace, io.residual)
            box = Box(at.image + n, 0, left, 1, pixels, channel, count)
            call(a.gradient.stage, own, a.gradient, box, view, 1, 1)

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        task, out_block = divmod(task, a.out_blocks)
        task, slab = divmod(task, a.slabs)
        task, plane = divmod(task, a.planes)
        split, group = divmod(task, a.groups)
        first_in, first_out = slab * a.slab, out_block * a.block_outs
        ins, outs = min(a.slab, a.ins - first_in), min(a.block_outs, a.outs - first_out)
        count, first_out = ins * a.taps, group * a.outs + first_out
        channel = plane * (a.src.channels_in // a.planes) + (
            group * a.ins + first_in if is_dense else first_out
        )
        workspace, pitch = io.workspace + thread * a.share, (count + height - 1) // height * height
        panel, sums = (
            pointer_to(kind, workspace + a.panels_start),
            pointer_to(kind, workspace + a.sums_start),
        )
        offsets = pointer_to(np.int64, workspace + a.offsets_start)
        for i in range(0, (outs + width - 1) // width * width * pitch, width):
            store(sums + i, splat(zero, width))

        for block in range(
            split * a.split_blocks, min((split + 1) * a.split_blocks, a.pixel_blocks)
        ):
            at = find_region(a.src, a.blocks, block)
            if has_inputs:
                stage_patch(
                    io, a.src, a.blocks, at, workspace, size, channel, ins if is_dense else outs
                )
            pixels = _list_pixels(a, at, offsets)
            for i in range(0, outs, width):
                stage_panel(io, a, at, first_out + i, min(width, outs - i), panel)
                patch = pointer_to(kind, workspace) + (0 if is_dense else i)
                add_panel(a.windows, count, patch, offsets, panel, pixels, sums + i * pitch)

        dst = pointer_to(kind, io.dst) + (
            split * a.weights + plane * a.plane_step + first_in * a.in_step
        )
        for top in range(0, count, LINE):
            for out in range(outs):
                own, column = (
                    dst + (first_out + out) * a.out_step,
                    sums + (out // width * width * pitch + out % width),
                )
                for row in range(top, min(top + LINE, count)):
                    own[a.places[row]] = column[row * width]

    return run_task


@inline
def _list_pixels(a: Arguments, at: Region, offsets: Longs) -> int:
    """List where the window of each of a block's pixels starts, and return their count."""
    b, count = a.blocks, 0
    for n in range(at.images):
        for y in range(at.lines):
            row = n * b.image_pitch + y * b.y.stride * b.row_pitch
            for x in range(at.columns):
                offsets[count + x] = row + x * b.x.stride * a.column_pitch
            count += at.columns
    return count


def _by_lanes(width: int, has_inputs: bool) -> Any:
    @rowwise
    def add(total: Vector, window: Any, offset: int, gradients: Vector) -> Vector:
        return (
            fma(load(window + offset, width), gradients, total) if has_inputs else total + gradients
        )

    @inline
    def accumulate(
        acc: Any, windows: Any, offsets: Longs, panel: Any, pixels: int, ahead: Any, pace: int
    ) -> Any:
        for k in range(pixels):
            acc = add(acc, windows, offsets[k], load(panel + k * width, width))
        return acc

    return accumulate


def finish(isa: str, real: DType, dtype: DType) -> Callable[..., None]:
    kind, written, zero, narrow = (
        real.storage,
        dtype.storage,
        real.storage(0),
        caster(isa, real, dtype),
    )

    def run_task(io: Buffers, a: Finish, task: int, thread: int) -> None:
        for i in range(task * a.task_weights, min((task + 1) * a.task_weights, a.weights), LINE):
            total, sums = splat(zero, LINE), pointer_to(kind, io.src) + i
            for first in range(0, a.splits, ADDED_TOGETHER):
                part = splat(zero, LINE)
                for split in range(first, min(first + ADDED_TOGETHER, a.splits)):
                    part = part + load_part(sums + split * a.weights, LINE, a.weights - i)
                total = total + part
            store_part(pointer_to(written, io.dst) + i, narrow(total), a.weights - i)

    return run_task
