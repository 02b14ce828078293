"""This kernel computes an FFT convolution on the CPU, by overlap-save.

Tiling: a task is a block of tiles by some output channels. For each slab of input channels, it
transforms every tile, and accumulates the products of the spectra. The register tile is two tiles
by two output channels. The SIMD lanes hold frequencies, so they are full for any channel count.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents. Only the slab size affects
the order of accumulation.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.jit import call, inline, rows, rowwise
from opkernels._backends.cpu.simd import ZERO, Vector, load, load_rows, prefetch, splat, store
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, View
from opkernels._kernels.conv.cpu.product import repeated
from opkernels._kernels.conv.cpu.repair import all_finite
from opkernels.conv_fft.cpu.abi import Arguments, Filters
from opkernels.conv_fft.cpu.outliers import clear_outliers


def transform_filters(lanes: int) -> Callable[..., None]:
    """Return the kernel that transforms the weights in `src`, one filter in each task.

    Each filter is flipped, because the FFT convolves and the operator cross-correlates.
    """

    def run_task(io: Buffers, a: Filters, task: int, thread: int) -> None:
        fft, plane, taps = a.fft, io.workspace + thread * a.share, a.taps_y * a.taps_x
        for i in range(0, 2 * fft.points, LINE):
            store(plane + i, splat(ZERO, LINE))
        for r in range(a.taps_y):
            for s in range(a.taps_x):
                weight = io.src[(task + 1) * taps - 1 - (r * a.taps_x + s)]
                plane[r * fft.columns + s] = weight / fft.points
        out, channel = divmod(task, a.group_in)
        group, out = divmod(out, a.group_out)
        slab = group * ((a.group_in + a.slab - 1) // a.slab) + channel // a.slab
        first = (slab * fft.bins * a.group_out + out) * a.slab + channel % a.slab
        call(fft.forward, fft, plane, io.dst + 2 * lanes * first, 2 * lanes * a.group_out * a.slab)

    return run_task


def overlap_save(lanes: int) -> Callable[..., None]:
    multiply, size = _multiplier(lanes), 2 * lanes

    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        layer, fft, planes = a.layer, a.fft, io.workspace + thread * a.share
        task, block = divmod(task, a.tile_blocks)
        group, out_block = divmod(task, a.out_blocks)
        first_tile, first_out = block * a.block_tiles, out_block * a.block_outs
        tiles = min(a.block_tiles, layer.batch * a.tiles_y * a.tiles_x - first_tile)
        outs = min(a.block_outs, layer.group_out - first_out)
        inputs, acc_buf = planes + a.inputs_start, planes + a.acc_buf_start

        with_outliers = 0  # a bit for each tile
        for slab in range(a.slabs):
            channels = min(a.slab, layer.group_in - slab * a.slab)
            for tile in range(tiles):
                image, top, left = _find_tile(a, first_tile + tile)
                top, left, c = top - layer.pad_top, left - layer.pad_left, 0
                while c < channels:
                    first = group * layer.group_in + slab * a.slab + c
                    count = min(a.planes, channels - c)
                    box = Box(image, top, left, fft.rows, fft.columns, first, count)
                    view = View(planes, fft.columns, a.plane_pitch)
                    call(layer.stage, io, layer, box, view, 1, 1)
                    for i in range(count):
                        plane = planes + i * a.plane_pitch
                        with_outliers |= clear_outliers(plane, 2 * fft.points) << tile
                        spectrum = inputs + (tile * a.slab + c + i) * size
                        call(fft.forward, fft, plane, spectrum, a.inputs_pitch)
                    c += count
            first = ((group * a.slabs + slab) * fft.bins * layer.group_out + first_out) * a.slab
            multiply(a, inputs, a.weights + first * size, acc_buf, tiles, outs, channels, slab)

        corner = (layer.taps_y - 1) * fft.columns + layer.taps_x - 1  # a plane's first output
        for tile in range(tiles):
            image, top, left = _find_tile(a, first_tile + tile)
            height = min(fft.rows - layer.taps_y + 1, layer.out_height - top)
            width, k = min(fft.columns - layer.taps_x + 1, layer.out_width - left), 0
            while k < outs:
                first, count = group * layer.group_out + first_out + k, min(a.planes, outs - k)
                for i in range(count):
                    plane, own = planes + i * a.plane_pitch, (tile * a.block_outs + k + i) * size
                    call(fft.inverse, fft, plane, acc_buf + own, a.acc_pitch)
                    box = Box(image, top, left, height, width, first + i, 1)
                    view = View(plane + corner, fft.columns, a.plane_pitch)
                    # With the outliers removed, only huge weights can make a plane non-finite.
                    if a.few_products or not all_finite(plane, 2 * fft.points):
                        call(a.repair.routine, io, layer, a.repair, box, view)
                        continue
                    if a.guard.routine:
                        call(a.guard.routine, io, a, planes, plane, box)
                    if with_outliers >> tile & 1:
                        call(a.add_outliers, io, layer, a.repair.weights, box, view)
                box = Box(image, top, left, height, width, first, count)
                call(layer.write, io, layer, box, View(planes + corner, fft.columns, a.plane_pitch))
                k += count

    return run_task


@inline
def _find_tile(a: Arguments, tile: int) -> tuple[int, int, int]:
    """Return a tile's image, and the row and the column of its first output."""
    row, column = divmod(tile, a.tiles_x)
    image, row = divmod(row, a.tiles_y)
    height, width = a.fft.rows - a.layer.taps_y + 1, a.fft.columns - a.layer.taps_x + 1
    return image, row * height, column * width


@formula
def _add_products(acc: list[Term], x: list[Term], w: list[Term]) -> list[Term]:
    """Accumulate the complex product of each bin of `x` with each bin of `w`."""
    pairs = [(x[i : i + 2], w[j : j + 2]) for i in range(0, len(x), 2) for j in range(0, len(w), 2)]
    for n, ((a, b), (c, d)) in enumerate(pairs):
        acc[2 * n] = acc[2 * n] + a * c - b * d
        acc[2 * n + 1] = acc[2 * n + 1] + a * d + b * c
    return acc


def _multiplier(lanes: int) -> Any:
    size = 2 * lanes

    @inline
    def one_bin(first: Floats, pitch: int) -> Any:
        return load_rows(first, lanes, 2, lanes)

    @inline
    def two_bins(first: Floats, pitch: int) -> Any:
        return load_rows(first, lanes, 2, lanes) + load_rows(first + pitch, lanes, 2, lanes)

    @rowwise
    def store_or_add(
        total: Vector, i: int, acc_buf: Floats, pitch: int, in_row: int, done: int
    ) -> None:
        stored = acc_buf + (i // in_row * pitch + i % in_row * lanes)
        store(stored, total + load(stored, lanes) if done else total)

    def block_of(tiles: int, outs: int) -> Any:
        inputs_of, weights_of = (two_bins if n == 2 else one_bin for n in (tiles, outs))
        count, in_row = 2 * tiles * outs, 2 * outs

        @inline
        def block(
            a: Arguments,
            x: Floats,
            w: Floats,
            acc_buf: Floats,
            channels: int,
            done: int,
            ahead: int,
        ) -> None:
            acc, pitch = repeated(rows(count), splat(ZERO, lanes)), a.slab * size
            for c in range(0, channels * size, size):
                prefetch(w + (ahead + c))
                acc = _add_products(acc, inputs_of(x + c, pitch), weights_of(w + c, pitch))
            store_or_add(acc, rows(count), acc_buf, a.block_outs * size, in_row, done)

        return block

    square, wide, tall, single = block_of(2, 2), block_of(1, 2), block_of(2, 1), block_of(1, 1)

    @inline
    def multiply(
        a: Arguments, inputs: Floats, weights: Floats, acc_buf: Floats,
        tiles: int, outs: int, channels: int, done: int,
    ) -> None:  # fmt: skip
        pitch = a.slab * size
        for frequency in range(a.fft.bins):
            for out in range(0, outs, 2):
                w = weights + (frequency * a.layer.group_out + out) * pitch
                following = 2 if out + 2 < outs else a.layer.group_out - out
                for tile in range(0, tiles, 2):
                    x = inputs + (frequency * a.inputs_pitch + tile * pitch)
                    y = acc_buf + (frequency * a.acc_pitch + (tile * a.block_outs + out) * size)
                    ahead = (following + tile // 2 % 2) * pitch
                    if tile + 1 < tiles and out + 1 < outs:
                        square(a, x, w, y, channels, done, ahead)
                    elif out + 1 < outs:
                        wide(a, x, w, y, channels, done, ahead)
                    elif tile + 1 < tiles:
                        tall(a, x, w, y, channels, done, ahead)
                    else:
                        single(a, x, w, y, channels, done, ahead)

    return multiply
