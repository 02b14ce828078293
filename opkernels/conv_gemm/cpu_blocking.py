"""How the CPU's implicit GEMM cuts a problem into tasks that fit the caches.

A task is a block of output pixels by some panels of output channels. It walks the input channels
a slab at a time, and each slab's products a chunk at a time, so that one panel's chunk of weights
stays in L1 while the block's pixels go by. Slabs and chunks fix the order of the sums, and depend
on the problem alone. Blocks do not touch that order, and are fitted to the number of threads.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from opkernels.conv.problem import Axis, Problem
from opkernels.conv_gemm.cpu_abi import LINE
from opkernels.runtime.integers import ceil_div, round_up

CHUNK = 320  # the most products in one running sum, which also keeps its rounding error small
PATCH_FLOATS = 32 << 10  # a block's input and its partial sums share L2
SUMS_FLOATS = 32 << 10
BLOCK_PIXELS = 1024


class Window(NamedTuple):
    """How one axis of a block's input lies in its patch.

    Usually as one band of pixels. Where dilation leaves gaps that no tap reads, each tap gets a
    band of its own, so a patch stays small however large the dilation.
    """

    bands: int
    reach: int  # of one output within a band
    tap_step: int
    size: int

    @classmethod
    def of(cls, axis: Axis, outputs: int) -> "Window":
        span = (outputs - 1) * axis.stride + 1
        if span < axis.dilation:
            return cls(axis.taps, 1, span, axis.taps * span)
        return cls(1, axis.reach, axis.dilation, span + axis.reach - 1)


class Block(NamedTuple):
    images: int
    rows: int
    columns: int
    panels: int

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns


def flattened(p: Problem) -> Problem:
    """A plain 1×1 convolution as one long row, so that blocks may end anywhere."""
    if p.taps > 1 or any(a.stride > 1 or a.padded > a.size for a in (p.y, p.x)):
        return p
    batch = 1 if p.channels_last else p.batch
    return dataclasses.replace(p, batch=batch, y=Axis(1), x=Axis(p.pixels // batch))


def in_place(p: Problem) -> bool:
    """Whether the source is read where it lies, with no patch."""
    return p.channels_last and p.taps == 1 and all(a.padded == a.size for a in (p.y, p.x))


def slab(p: Problem) -> int:
    """Input channels for each patch: whole cache lines, unless the kernel is very large."""
    unit = LINE if p.taps <= 64 else 1
    most = max(unit, CHUNK // p.taps // unit * unit)
    return min(p.group_in, round_up(ceil_div(p.group_in, ceil_div(p.group_in, most)), unit))


def chunk(p: Problem) -> int:
    depth = slab(p) * p.taps
    return ceil_div(depth, ceil_div(depth, CHUNK))


def keeps_sums(p: Problem) -> bool:
    """Whether sums wait in the workspace: for another chunk, or to be transposed."""
    return chunk(p) < p.depth or not p.channels_last


def counts(p: Problem, block: Block, width: int) -> Block:
    """How many blocks there are along each of a block's axes."""
    totals = (p.batch, p.y.out, p.x.out, ceil_div(p.group_out, width))
    return Block(*map(ceil_div, totals, block))


def choose(p: Problem, height: int, width: int, lanes: int, threads: int) -> Block:
    """The block that is expected to finish first, for a tile of `height` pixels by `width`."""
    channels, sums, staged = slab(p), keeps_sums(p), not in_place(p)

    def cycles(block: Block) -> float:
        patch = block.pixels
        if staged:
            patch = (
                block.images * Window.of(p.y, block.rows).size * Window.of(p.x, block.columns).size
            )
        outputs = block.panels * width
        excess = max(
            patch * channels / PATCH_FLOATS, sums * block.pixels * outputs / SUMS_FLOATS, 1
        )
        pixels = max(block.pixels, ceil_div(block.pixels, height) * (height - 1))
        task = (
            pixels * outputs * p.depth / lanes / 2  # two multiply-adds a cycle
            + outputs * p.depth / 4  # fetching the weights
            + patch * p.group_in / (2 if staged else 4)  # and the pixels
            + 300
        )
        n = counts(p, block, width)
        tasks = p.groups * n.pixels * n.panels
        # The last tasks rarely end together: allow a share of one for the wait.
        return task * (ceil_div(tasks, threads) + 0.1 * (threads > 1)) * excess**2

    shapes = itertools.product(_pixel_blocks(p, height), _splits(ceil_div(p.group_out, width)))
    return min((Block(*pixels, panels) for pixels, panels in shapes), key=cycles)


def _pixel_blocks(p: Problem, height: int) -> Iterator[tuple[int, int, int]]:
    for images in _splits(p.batch, BLOCK_PIXELS // (p.y.out * p.x.out)):
        yield images, p.y.out, p.x.out
    for columns in _splits(p.x.out, BLOCK_PIXELS):
        if (
            columns == p.x.out
            or columns >= (height if p.y.out == 1 else 8 * height)
            or columns == 1
        ):
            for rows in _splits(p.y.out, BLOCK_PIXELS // columns):
                yield 1, rows, columns


def _splits(total: int, most: int | None = None) -> list[int]:
    """Sizes up to `most` that cut `total` into 1, 2, 3, 4, 6, 8, 12 ... even parts."""
    parts = (factor << power for power in range(total.bit_length() + 1) for factor in (1, 3))
    sizes = {ceil_div(total, n) for n in parts}
    return sorted((size for size in sizes if most is None or size <= most), reverse=True)
