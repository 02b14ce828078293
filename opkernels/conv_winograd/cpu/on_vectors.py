"""This module builds kernel.py with the products in vector registers.

Tiling: the register tile is `height` Winograd tiles by `width` channels. A plane of the transformed
inputs has 16 channels of float32, or 32 of int16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import call, inline, pointer_to, rows
from opkernels._backends.cpu.simd import splat, store_rows
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.product import (
    UNROLL,
    add_stored,
    microkernel_over_channels,
    repeated,
    row_pointers,
)
from opkernels.conv_winograd.cpu import kernel
from opkernels.conv_winograd.cpu.abi import Arguments, StridedView


def winograd(staged: DType) -> Callable[..., None]:
    word = 4 // staged.itemsize  # channels in 32 bits

    @inline
    def across(
        a: Arguments, lines: Floats, columns: int, inputs: Floats,
        tiles: int, done: int, channels: int,
    ) -> None:  # fmt: skip
        for c in range(0, (channels + word - 1) // word, LINE):
            src = StridedView(lines + c * columns, LINE, a.lines_pitch, a.x.outputs * LINE)
            plane = inputs + (done // word + c) * a.block_tiles
            dst = StridedView(plane, a.inputs_pitch, a.x.inputs * a.inputs_pitch, LINE)
            call(a.x.forward, src, dst, a.y.inputs, tiles)

    return kernel.winograd(across, staged)


def multiplier(height: int, width: int, isa: str, dtype: DType) -> Callable[..., None]:
    accumulate, word = microkernel_over_channels(width, 2, isa, dtype), 4 // dtype.itemsize
    factor, kind = dtype.storage, np.float32 if dtype.is_float else np.int32

    def of_height(height: int) -> Any:
        @inline
        def tile(
            a: Arguments, inputs: Floats, weights: Floats, acc_buf: Floats,
            steps: int, done: int, ahead: Floats, pace: int,
        ) -> None:  # fmt: skip
            row, sums = rows(height), pointer_to(kind, acc_buf)
            zeros = repeated(row, splat(kind(0), width))
            windows = row_pointers(row, pointer_to(factor, inputs), LINE * word)
            own = pointer_to(factor, weights)
            acc = accumulate(zeros, windows, a.offsets, own, steps, ahead, pace)
            if done:
                acc = add_stored(acc, row, sums, width)
            store_rows(sums, width, acc)

        return tile

    # With three heights, nearly any number of tiles is covered without waste.
    tall, middle, short = (of_height(height - less) for less in range(3))

    def multiply(
        a: Arguments, inputs: Floats, weights: Floats, acc_buf: Floats,
        tiles: int, sheet: int, channels: int, done: int,
    ) -> None:  # fmt: skip
        steps = (channels + word - 1) // word
        points, point_pitch = a.y.inputs * a.x.inputs, a.point_pitch
        runs = (tiles + height - 1) // height
        least, longer = divmod(tiles, runs)
        # The register tiles share the prefetching of the next weights, which often miss the cache.
        pace = (UNROLL * width + runs - 1) // runs
        for point in range(points):
            for panel in range(sheet):
                own = weights + (panel * points + point) * point_pitch
                if panel + 1 < sheet:
                    ahead = own + points * point_pitch
                else:
                    following = point + 1 if point + 1 < points else sheet * points
                    ahead = weights + following * point_pitch
                x = inputs + point * a.inputs_pitch
                y = acc_buf + (panel * points + point) * a.acc_pitch
                for run in range(runs):
                    count = least + (run < longer)
                    if count == height:
                        tall(a, x, own, y, steps, done, ahead, pace)
                    elif count == height - 1:
                        middle(a, x, own, y, steps, done, ahead, pace)
                    else:
                        count = height - 2
                        short(a, x, own, y, steps, done, ahead, pace)
                    x, y = x + count * LINE, y + count * width
                    ahead = ahead + steps // UNROLL * pace

    return multiply
