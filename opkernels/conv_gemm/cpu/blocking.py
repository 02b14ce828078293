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

import numpy as np

from opkernels._backends.cpu.target import Traits
from opkernels._core.dtypes import BFLOAT16, FLOAT32, INT16, DType
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.cpu.blocks import Window, finishing_time, splits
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


class Steps(NamedTuple):
    """This divides a problem's depth into steps, which each take 32 bits of the patch."""

    p: Problem
    staged: DType  # the patch's dtype

    @classmethod
    def of(cls, problem: Problem, traits: Traits, fits_int8: bool = True) -> "Steps":
        """Take the narrowest dtype that the processor has a dot product for."""
        p = problem.flattened()
        if p.quantised:
            return cls(p, (fits_int8 and traits.byte_dot) or INT16)
        # A float cannot share its word with a neighbour of no weight, since 0 × Inf is NaN. So an
        # odd channel is paired with a zero, which only the plain `stage` routine writes.
        fills_words = p.group_in % 2 == 0 or (p.group_in > 1 and p.is_plain and not p.prologue)
        in_pairs = p.dtype == BFLOAT16 and fills_words and not p.guarded
        return cls(p, BFLOAT16 if in_pairs and traits.bfloat16_dot else FLOAT32)

    @property
    def word(self) -> int:
        """Return the number of inputs in a step."""
        return 4 // self.staged.itemsize

    @property
    def in_place(self) -> bool:
        """Return whether the kernel reads the source in place, with no patch."""
        p = self.p
        unpadded = p.y.padded == p.y.size and p.x.padded == p.x.size
        is_plain = p.reads_channels_last and p.dtype == self.staged and not p.prologue
        return is_plain and p.is_plain and p.taps == 1 and unpadded and p.group_in % self.word == 0

    @property
    def is_planar(self) -> bool:
        """Return whether the patch is planar: for NCHW, unless a word needs adjacent channels."""
        return not self.p.reads_channels_last and self.word == 1

    def over(self, channels: int) -> int:
        """Return the number of steps for so many channels."""
        p = self.p
        if self.crosses_pixels:
            return p.y.taps * ceil_div(p.x.taps * channels, self.word)
        return ceil_div(channels, self.word) * p.taps

    @property
    def total(self) -> int:
        return self.over(self.p.group_in)

    @property
    def crosses_pixels(self) -> bool:
        """Return whether words run along a window's whole row, as the channels do not fill them."""
        channels, x = self.p.group_in, self.p.x
        is_ragged = self.p.quantised and channels % self.word > 0
        return is_ragged and x.dilation == 1 and x.stride <= x.taps and self.slab == channels

    @property
    def slab(self) -> int:
        """Return the channels in a patch: whole cache lines, unless the window is very large."""
        taps, word = self.p.taps, self.word
        unit = LINE if taps <= 64 else 4 if taps <= 256 else 1
        return even_part(self.p.group_in, CHUNK // taps * word, unit * word)

    @property
    def patch_channels(self) -> int:
        """Return a slab's channels, and the zero that fills the last word of floats."""
        return self.slab if self.p.quantised else round_up(self.slab, self.word)

    @property
    def chunk(self) -> int:
        return even_part(self.over(self.slab), CHUNK)

    @property
    def spills_accumulators(self) -> bool:
        """Return whether sums wait in the workspace, for another chunk or to be transposed."""
        return self.chunk < self.total or not self.p.channels_last

    def in_order(self, slab: np.ndarray) -> np.ndarray:
        """Reshape (..., channels, taps) to (..., steps, word), tap row by tap row."""
        p, word, outer = self.p, self.word, slab.shape[:-2]
        if p.taps == word == 1:
            return slab
        rows = slab.reshape(*outer, -1, p.y.taps, p.x.taps).swapaxes(-3, -2)
        if word == 1:
            return rows.reshape(*outer, -1, 1)
        if self.crosses_pixels:
            rows = rows.swapaxes(-2, -1).reshape(*outer, p.y.taps, -1, 1)
        channels, across = rows.shape[-2:]
        words = np.zeros((*outer, p.y.taps, ceil_div(channels, word), across, word), slab.dtype)
        for i in range(word):  # Zeros fill the last word.
            words[..., : ceil_div(channels - i, word), :, i] = rows[..., i::word, :]
        return words.reshape(*outer, -1, word)


def weights_dominate(p: Problem) -> bool:
    """Return whether there are more weights than inputs, so that tasks should share weights."""
    return p.group_out * p.taps > p.batch * p.y.size * p.x.size


def counts(p: Problem, block: Block, width: int) -> Block:
    """Return the number of blocks along each axis."""
    totals = (p.batch, p.y.out, p.x.out, ceil_div(p.group_out, width))
    return Block(*map(ceil_div, totals, block))


def choose(steps: Steps, height: int, width: int, lanes: int, threads: int) -> Block:
    """Return the block with the least estimated time, for tiles of `height` pixels by `width`."""
    p, channels, depth = steps.p, steps.slab / steps.word, steps.total
    spills, staged = steps.spills_accumulators, not steps.in_place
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
