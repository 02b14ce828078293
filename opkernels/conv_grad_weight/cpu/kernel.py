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
from opkernels._backends.cpu.jit import inline, outline, pointer_to, rows, rowwise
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
from opkernels._kernels.conv.cpu.abi import LINE, Buffers
from opkernels._kernels.conv.cpu.patch import find_region, stage_patch
from opkernels._kernels.conv.cpu.product import add_stored, microkernel_over_channels, repeated
from opkernels.conv_grad_weight.cpu.abi import Arguments, Finish
from opkernels.conv_grad_weight.cpu.tasks import find_task, list_pixels, stage_gradients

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

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        t, own = a.tasks, find_task(a.tasks, task)
        count, outs = own.ins * t.taps, own.outs
        channel = own.first_in + (0 if is_dense else own.first_out)
        workspace, pitch = io.workspace + thread * a.share, (count + height - 1) // height * height
        panel, sums = (
            pointer_to(kind, workspace + a.panels_start),
            pointer_to(kind, workspace + a.sums_start),
        )
        offsets = pointer_to(np.int64, workspace + a.offsets_start)
        for i in range(0, (outs + width - 1) // width * width * pitch, width):
            store(sums + i, splat(zero, width))

        for block in range(own.first_block, own.end_block):
            at = find_region(t.src, t.blocks, block)
            if has_inputs:
                channels = own.ins if is_dense else outs
                stage_patch(io, t.src, t.blocks, at, workspace, size, channel, channels)
            pixels = list_pixels(t, at, offsets)
            for i in range(0, outs, width):
                first, lanes = own.first_out + i, min(width, outs - i)
                stage_gradients(io, t, at, first, lanes, panel, width, width)
                patch = pointer_to(kind, workspace) + (0 if is_dense else i)
                add_panel(a.windows, count, patch, offsets, panel, pixels, sums + i * pitch)

        for top in range(0, count, LINE):
            for out in range(outs):
                weights = pointer_to(kind, io.dst) + (own.start + out * t.out_step)
                column = sums + (out // width * width * pitch + out % width)
                for row in range(top, min(top + LINE, count)):
                    weights[t.places[row]] = column[row * width]

    return run_task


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
