"""This module lays out the patch of amx_kernel.py, and chooses its blocks.

Folding and chunks fix the order of accumulation, and depend on the problem alone. Blocks do not
affect that order, and are fitted to the number of threads.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS
from opkernels._core.integers import ceil_div, even_part, round_up
from opkernels._kernels.conv.cpu.abi import Blocks
from opkernels._kernels.conv.cpu.blocks import Window, finishing_time, splits
from opkernels._kernels.conv.cpu.tile_formats import CYCLES, SIDE, Format, format_of
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_gemm.cpu.blocking import Block, weights_dominate

MAX_FOLDED = 512  # the most elements in a window's row that are folded into one pixel
# This is the most steps that are accumulated in tiles. Their weights then stay in L1, unless they
# are split, and the rounding error stays small.
CHUNK = 12
PATCH_BYTES, WEIGHT_BYTES = 768 << 10, 768 << 10  # These share an L2 of 2 MiB.
MAX_PATCH_BYTES = 4 << 20
BLOCK_PIXELS = 1024
LINE_CYCLES = 8  # to fetch a cache line from the shared cache


class Tiling(NamedTuple):
    """A tiling says how a problem's inputs lie in tiles."""

    p: Problem
    form: Format
    folded: bool
    in_place: bool
    planes: int  # for each piece
    steps: int

    @classmethod
    def of(cls, problem: Problem) -> "Tiling":
        p, form = problem.flattened(), format_of(problem.dtype, problem.precision)
        row = p.x.taps * p.group_in
        apart, together = ceil_div(p.group_in, form.depth), ceil_div(row, form.depth)
        # Folding copies each input several times, so it must save many steps.
        folded = p.x.dilation == 1 and row <= MAX_FOLDED and together <= 0.7 * apart * p.x.taps
        is_matrix = p.batch * p.y.padded * p.x.stride * p.taps == 1 and p.x.padded == p.x.size
        is_plain = p.reads_channels_last and form.pieces == 1 and not p.prologue and p.is_plain
        in_lines = p.group_in % form.depth == p.src_pixel_stride % form.depth == 0
        in_place = is_matrix and is_plain and in_lines and p.x.size >= TILE_ROWS
        if folded:
            return cls(p, form, True, False, together, together * p.y.taps)
        return cls(p, form, False, in_place, apart, apart * p.taps)

    @property
    def chunk(self) -> int:
        return even_part(self.steps, CHUNK)

    @property
    def pixel_bytes(self) -> int:
        return self.planes * self.form.pieces * TILE_ROW_BYTES

    def windows(self, rows: int, columns: int) -> tuple[Window, Window]:
        y, x = Window.of(self.p.y, rows, True), Window.of(self.p.x, columns, True)
        return y, Window(1, 1, self.p.x.stride, 1, 1, columns) if self.folded else x

    def measure(self, images: int, rows: int, columns: int) -> tuple[int, int]:
        """Return the pixels in a block's patch, and about how many tiles cover its outputs."""
        y, x = self.windows(rows, columns)
        span, area = (rows - 1) * x.length + columns, y.size * x.size
        tiles = images * min(rows * ceil_div(columns, TILE_ROWS), ceil_div(span, TILE_ROWS))
        return images * area, min(tiles, ceil_div((images - 1) * area + span, TILE_ROWS))

    def patch(self, block: Block) -> tuple[Blocks, np.ndarray, int]:
        """Return the patch's layout in pixels, each step's offset in bytes, and the total bytes."""
        p, (images, rows, columns, _) = self.p, block
        y, x = self.windows(rows, columns)
        counts = ceil_div(p.y.out, rows), ceil_div(p.x.out, columns)
        band = y.length * x.length
        area = y.bands * x.bands * band
        down, across = y.as_bands(x.bands * band), x.as_bands(band)
        plane = 1 if self.in_place else images * area | 1  # An odd pitch spreads over cache sets.
        blocks = Blocks(images, rows, columns, *counts, down, across, area, x.length, plane)
        taps = np.add.outer(
            y.offsets(p.y, down.pitch, x.length), [0] if self.folded else x.offsets(p.x, band, 1)
        )
        firsts = np.arange(self.planes, dtype=np.int64) * self.form.pieces * plane
        size = 0 if self.in_place else plane * self.pixel_bytes + TILE_BYTES
        return blocks, np.add.outer(firsts, taps).ravel() * TILE_ROW_BYTES, size

    def by_step(self, filters: np.ndarray) -> np.ndarray:
        """Reshape (..., channels, taps) to (..., depth), in the order of the steps."""
        p, outer, depth = self.p, filters.shape[:-2], self.form.depth
        if self.folded:
            rows = filters.reshape(*outer, p.group_in, p.y.taps, p.x.taps)
            filters = np.moveaxis(rows, -1, -3).reshape(*outer, -1, p.y.taps)
        whole = np.zeros((*outer, self.planes * depth, filters.shape[-1]), filters.dtype)
        whole[..., : filters.shape[-2], :] = filters
        return whole.reshape(*outer, self.planes, depth, -1).swapaxes(-2, -1).reshape(*outer, -1)

    def choose(self, threads: int) -> Block:
        """Return the block with the least estimated time. The estimates are in cycles."""
        p, panels = self.p, ceil_div(self.p.group_out, SIDE)
        width = min(ceil_div(p.group_out, TILE_ROWS), 2)
        tile = width * self.steps * len(self.form.terms) * CYCLES + 4 * TILE_ROWS * width
        panel_bytes = self.steps * self.form.step_bytes
        fetch = panel_bytes * width // 2 // TILE_ROW_BYTES * LINE_CYCLES
        shares = [(n, p.groups * ceil_div(panels, n)) for n in splits(panels)]
        least, best = math.inf, (0, 0, 0, 0)
        for images, rows, columns in _pixel_blocks(p):
            patch, tiles = self.measure(images, rows, columns)
            blocks = math.prod(map(ceil_div, (p.batch, p.y.out, p.x.out), (images, rows, columns)))
            runs = images * rows * p.y.stride  # Short rows are slow to start, and to fetch.
            staging = patch * self.pixel_bytes / TILE_ROW_BYTES * 5 + 200 * runs + 1200
            excess = max(patch * self.pixel_bytes / PATCH_BYTES, 1)
            products = (tiles + 0.3 * (tiles % 2)) * tile + 200
            for n, parts in shares:
                # Weights that stay in L2 are fetched once by each thread that needs them.
                stay = (n if weights_dominate(p) else panels) * panel_bytes <= WEIGHT_BYTES
                waiting = fetch * (min(threads / blocks, 1) if stay else 1)
                panel = max(products, waiting) + 0.3 * min(products, waiting)
                cycles = finishing_time(staging + n * panel, blocks * parts, threads) * excess
                if cycles < least:
                    least, best = cycles, (images, rows, columns, n)
        return Block(*best)


def _pixel_blocks(p: Problem) -> Iterator[tuple[int, int, int]]:
    rows, columns = p.y.out, p.x.out
    for images in splits(p.batch, BLOCK_PIXELS // (rows * columns)):
        yield images, rows, columns
    unit = SIDE if rows == 1 else TILE_ROWS
    widths = {min(round_up(n, unit), columns) for n in splits(columns, BLOCK_PIXELS)}
    for width in sorted(widths | {min(TILE_ROWS, columns)}):
        for height in splits(rows, BLOCK_PIXELS // width):
            yield 1, height, width
