"""This kernel computes any convolution of float64 on the CPU, as an implicit GEMM.

Tiling: a task is PIXELS consecutive outputs of one group, for a block of its output channels. It
gathers their inputs for a chunk of the depth at a time. The register tile is OUTS output channels
by `width` pixels.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, and
writes all of `dst`. Each chunk is summed on its own, which keeps the rounding error small.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Doubles, Longs
from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import inline, pointer_to, rows
from opkernels._backends.cpu.scalar_code import float64_activator
from opkernels._backends.cpu.simd import load, load_every, splat, store, store_every, store_rows
from opkernels._core.activations import Activation
from opkernels._kernels.conv.cpu.abi import Buffers
from opkernels._kernels.conv.cpu.product import (
    add_stored,
    microkernel_over_pixels,
    repeated,
    row_pointers,
)
from opkernels.conv_gemm.cpu.abi import FLOAT64_CHUNK as CHUNK
from opkernels.conv_gemm.cpu.abi import FLOAT64_OUTS as OUTS
from opkernels.conv_gemm.cpu.abi import FLOAT64_PIXELS as PIXELS
from opkernels.conv_gemm.cpu.abi import Float64Arguments


def implicit_gemm(width: int, activation: Activation) -> Callable[..., None]:
    accumulate, activate = microkernel_over_pixels(OUTS, width), float64_activator(activation)

    @inline
    def write(
        io: Buffers, a: Float64Arguments, totals: Doubles, c: int, at: int, count: int
    ) -> None:
        dst, residual = pointer_to(np.float64, io.dst), pointer_to(np.float64, io.residual)
        for i in range(0, count, width):
            own, added = at + c * a.out_channel + i * a.out_pixel, splat(-0.0, width)
            if io.residual:
                added = load_every(residual + own, a.out_pixel, width, count - i)
            values = load(totals + i, width) + a.bias[c]
            values = activate(
                values if a.residual_last else values + added, splat(a.slopes[c], width)
            )
            store_every(
                dst + own, a.out_pixel, values + added if a.residual_last else values, count - i
            )

    def run_task(io: Buffers, a: Float64Arguments, task: int, thread: int) -> None:
        task, block = divmod(task, a.panel_blocks)
        task, first = divmod(task, a.pixel_blocks)
        (image, group), first = divmod(task, a.groups), first * PIXELS
        count, first_panel = min(a.pixels - first, PIXELS), block * a.block_panels
        panels = min(a.block_panels, a.panels - first_panel)
        workspace = pointer_to(np.float64, io.workspace + thread * a.share)
        patch, totals, row = workspace + PIXELS, workspace + (1 + CHUNK) * PIXELS, rows(OUTS)
        src = pointer_to(np.float64, io.src) + (
            image * a.src_image + group * a.group_in * a.src_channel
        )
        places = pointer_to(np.int64, workspace)
        for i in range(0, panels * OUTS * PIXELS, width):
            store(totals + i, splat(0.0, width))
        for done in range(0, a.depth, CHUNK):
            steps = min(CHUNK, a.depth - done)
            for k in range(steps):
                tap, c = divmod(done + k, a.group_in)
                if k == 0 or c == 0:
                    _locate(a, first, count, tap, places)
                channel, line = src + c * a.src_channel, patch + k * PIXELS
                for i in range(PIXELS):
                    line[i] = channel[places[i]] if places[i] >= 0 else 0.0
            for panel in range(panels):
                start = ((group * a.panels + first_panel + panel) * a.depth + done) * OUTS
                weights = row_pointers(row, a.weights + start, 1)
                for i in range(0, count, width):
                    zeros, stored = (
                        repeated(row, splat(0.0, width)),
                        totals + (panel * OUTS * PIXELS + i),
                    )
                    acc = accumulate(zeros, weights, a.offsets, patch + i, steps)
                    store_rows(stored, PIXELS, add_stored(acc, row, stored, PIXELS))
        at, first_out = image * a.out_image + first * a.out_pixel, first_panel * OUTS
        for o in range(min(panels * OUTS, a.group_out - first_out)):
            write(io, a, totals + o * PIXELS, group * a.group_out + first_out + o, at, count)

    return run_task


@inline
def _locate(a: Float64Arguments, first: int, count: int, tap: int, places: Longs) -> None:
    """Find the source pixel that each of a task's outputs reads through a tap, or -1 for none."""
    tap, s = divmod(tap, a.x.taps)
    q, r = divmod(tap, a.y.taps)
    done = 0
    while done < count:
        line, left = divmod(first + done, a.x.out)
        plane, line = divmod(line, a.y.out)
        z, y, run = (
            _read(a, a.z, plane, q),
            _read(a, a.y, line, r),
            min(a.x.out - left, count - done),
        )
        for i in range(run):
            x = _read(a, a.x, left + i, s)
            pixel = (z * a.y.size + y) * a.x.size + x
            places[done + i] = -1 if min(z, y, x) < 0 else pixel * a.src_pixel
        done += run
    for i in range(count, PIXELS):
        places[i] = -1


@inline
def _read(a: Float64Arguments, axis: Any, out: int, tap: int) -> int:
    return bordered(out * axis.stride - axis.before + tap * axis.dilation, axis.size, a.border)
