"""This module chooses the cache blocking of the CPU's implicit GEMM.

A task is a block of output pixels by some panels of output channels. It takes the input channels a
slab at a time, and each slab's part of the reduction dimension (K) a chunk at a time, so that one
panel's chunk of weights stays in L1 for all the block's pixels. Slabs and chunks fix the order of
accumulation, and depend on the problem alone. Blocks do not affect that order, and are fitted to
the number of threads.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opkernels._core.integers import ceil_div
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Window, even_part, finishing_time, splits
from opkernels._kernels.conv.problem import Problem

# This is the most steps that are accumulated in registers. It also keeps the rounding error small.
CHUNK = 320
PATCH_FLOATS = 32 << 10  # A block's patch and its accumulator buffer share L2.
ACC_FLOATS = 32 << 10
BLOCK_PIXELS = 1024


class Block(NamedTuple):
    images: int
    rows: int
    columns: int
    panels: int

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns


def in_place(p: Problem) -> bool:
    """Return whether the kernel reads the source in place, with no patch."""
    unpadded = p.y.padded == p.y.size and p.x.padded == p.x.size
    is_plain = p.reads_channels_last and p.dtype == "float32" and not p.prologue
    return is_plain and p.taps == 1 and unpadded


def is_planar(p: Problem) -> bool:
    """Return whether the patch is planar: for NCHW, unless uint8 needs channel pairs adjacent."""
    return not (p.reads_channels_last or p.quantised)


def steps(p: Problem, channels: int) -> int:
    """Return the micro-kernel's steps for `channels` channels. A uint8 step takes two inputs."""
    if pairs_cross_pixels(p):
        return p.y.taps * ceil_div(p.x.taps * channels, 2)
    return ceil_div(channels, 1 + p.quantised) * p.taps


def pairs_cross_pixels(p: Problem) -> bool:
    """Return whether uint8 inputs pair up along a window's whole row, as odd channel counts may."""
    if not (p.quantised and p.group_in % 2):
        return False
    return p.x.dilation == 1 and p.x.stride <= p.x.taps and slab(p) == p.group_in


def slab(p: Problem) -> int:
    """Return the input channels in a patch: whole cache lines, unless the window is very large."""
    per_step, unit = 1 + p.quantised, LINE if p.taps <= 64 else 4 if p.taps <= 256 else 1
    return even_part(p.group_in, CHUNK // p.taps * per_step, unit * per_step)


def chunk(p: Problem) -> int:
    return even_part(steps(p, slab(p)), CHUNK)


def spills_accumulators(p: Problem) -> bool:
    """Return whether accumulators wait in the workspace, for another chunk or to be transposed."""
    return chunk(p) < steps(p, p.group_in) or not p.channels_last


def counts(p: Problem, block: Block, width: int) -> Block:
    """Return the number of blocks along each axis."""
    totals = (p.batch, p.y.out, p.x.out, ceil_div(p.group_out, width))
    return Block(*map(ceil_div, totals, block))


def choose(p: Problem, height: int, width: int, lanes: int, threads: int) -> Block:
    """Return the block with the least estimated time, for tiles of `height` pixels by `width`."""
    channels, depth = slab(p) / (1 + p.quantised), steps(p, p.group_in)
    spills, staged = spills_accumulators(p), not in_place(p)
    panels, out_rows, out_columns = ceil_div(p.group_out, width), p.y.out, p.x.out
    shares = [(n, n * width, p.groups * ceil_div(panels, n)) for n in splits(panels)]
    least, best = math.inf, (0, 0, 0, 0)
    # However the pixels are cut, their products take this long, and each block adds `overhead`.
    work = p.groups * panels * width * depth / threads
    products, overhead = work * p.pixels / lanes / 2, work / 4 + 300 / threads
    for images, rows, columns in _pixel_blocks(p, height):
        pixels = patch = images * rows * columns
        if products + overhead * p.batch * out_rows * out_columns / pixels > least:
            continue
        runs = 0
        if staged:
            y, x = Window.of(p.y, rows), Window.of(p.x, columns)
            patch, runs = images * y.size * x.size, images * y.size * x.bands
        per_output = (
            max(pixels, ceil_div(pixels, height) * (height - 1)) * depth / lanes / 2  # two a cycle
            + depth / 4  # fetching the weights
        )
        rest = (
            patch * p.group_in / (2 if staged else 4)  # fetching the pixels
            + runs * p.group_in * (1 if p.channels_last else 24)  # starting a copy, dearer in NCHW
            + 300
        )
        blocks = (
            ceil_div(p.batch, images) * ceil_div(out_rows, rows) * ceil_div(out_columns, columns)
        )
        patch_excess = max(patch * channels / PATCH_FLOATS, 1)
        for n, outputs, parts in shares:
            cycles = finishing_time(outputs * per_output + rest, blocks * parts, threads)
            if cycles < least:
                cycles *= max(spills * pixels * outputs / ACC_FLOATS, patch_excess) ** 2
                if cycles < least:
                    least, best = cycles, (images, rows, columns, n)
    return Block(*best)


def _pixel_blocks(p: Problem, height: int) -> Iterator[tuple[int, int, int]]:
    out_rows, out_columns = p.y.out, p.x.out
    for images in splits(p.batch, BLOCK_PIXELS // (out_rows * out_columns)):
        yield images, out_rows, out_columns
    for columns in splits(out_columns, BLOCK_PIXELS):
        if columns in (out_columns, 1) or columns >= (height if out_rows == 1 else 8 * height):
            for rows in splits(out_rows, BLOCK_PIXELS // columns):
                yield 1, rows, columns
