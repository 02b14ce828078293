"""This module launches on_tiles.py, which is Winograd with its products on the matrix unit."""

import itertools
from dataclasses import dataclass

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import TILE_ROWS, Traits
from opkernels._core.dtypes import FLOAT16, FLOAT32
from opkernels._core.integers import ceil_div, even_part
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs, launcher, tile_formats
from opkernels._kernels.conv.cpu.tile_formats import CYCLES, SIDE, THREE_PRODUCTS, Format, format_of
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.cpu.abi import TileAxis
from opkernels.conv_winograd.cpu.launcher import Products, Winograd
from opkernels.conv_winograd.filtering import pairs
from opkernels.conv_winograd.matrices import Filter

SQUARES = [Filter(4, 3), Filter(4, 5)]
ROWS = [Filter(4, 3), Filter(4, 7)]
SLAB_VALUES = 4608  # the most transformed inputs of one tile in a slab
BLOCK_FLOATS, SHEET = 320 << 10, 32  # Processors with AMX have 2 MiB of L2.
# The sums run on from slab to slab, so more channels would add too much rounding error.
MAX_CHANNELS = 1024
MODULE = "opkernels.conv_winograd.cpu.on_tiles"


@dataclass(frozen=True, repr=False)
class AmxWinograd(Winograd, launcher.MatrixUnitKernel):
    dtypes = FLOAT32, FLOAT16  # Splitting would cost bfloat16 more than Winograd saves.

    @property
    def name(self) -> str:
        return super().name.replace("winograd", "winograd_amx")

    @property
    def tile(self) -> tuple[int, int, int]:
        return TILE_ROWS * self.x.outputs, SIDE, SLAB_VALUES // self.points

    def packing_cost(self, problem: Problem) -> None:
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        if problem.group_in > MAX_CHANNELS:
            return f"it takes at most {MAX_CHANNELS} input channels in a group"
        return super().refusal(problem, traits)

    def _products(self, p: Problem, isa: str) -> Products:
        form, most = _format(p), SLAB_VALUES // self.points
        # With several slabs, the accumulators of all a block's panels need room too.
        slab = p.group_in if p.group_in <= most else even_part(p.group_in, most // 2, SIDE)
        cycles = len(form.terms) * CYCLES / (TILE_ROWS**2 * form.depth)
        floats = form.pieces / 2
        return Products(TILE_ROWS, SIDE, slab, SHEET, floats, BLOCK_FLOATS, cycles, TILE_ROWS)

    def _product_features(
        self, p: Problem, isa: str, how: Products, repeats: int
    ) -> costs.Features:
        form, tiles = _format(p), self._tiles(p)
        points, steps = p.groups * self.points, ceil_div(p.group_in, form.depth)
        sums = points * ceil_div(tiles, TILE_ROWS) * 2 * ceil_div(p.group_out, SIDE)
        return costs.Features(
            tile_products=sums * steps * len(form.terms),
            tile_loads=sums * steps * form.pieces * (1 + (tiles <= TILE_ROWS) / 2),
            tile_stores=sums * (2 * ceil_div(p.group_in, how.slab) - 1),
            pieces=points * tiles * steps * form.pieces * repeats,
        )

    def _compiled(self, p: Problem, how: Products, traits: Traits) -> tuple[int, int]:
        form = _format(p)
        kernel = compiler.function(f"{MODULE}:winograd", form.pieces)
        return kernel, compiler.function(f"{MODULE}:multiplier", form, traits.emulates_tiles)

    def _axes(self, p: Problem, isa: str) -> tuple[TileAxis, TileAxis]:
        y, x = super()._axes(p, isa)
        forward = compiler.function(f"{MODULE}:forward", self.x.inputs, _format(p).pieces)
        return y, x._replace(forward=forward)

    def _pack(self, p: Problem, param: Param, how: Products) -> np.ndarray:
        form, panels = _format(p), ceil_div(p.group_out, SIDE)
        packed = tile_formats.empty_weights((p.groups, panels, self.points), p.group_in, form)
        layout, matrix = self._layout(p, SIDE), packing.matrix(p, param)
        for rows, own in zip(layout.rows, packed.reshape(-1, *packed.shape[2:]), strict=True):
            (panel,) = layout._replace(rows=rows[None]).pack(matrix)
            tile_formats.pack_panel(panel.swapaxes(1, 2), form, own)
        return packed


def _format(p: Problem) -> Format:
    """Transformed float16 has all of float32's digits, and its bound needs few of them."""
    return THREE_PRODUCTS if p.dtype == FLOAT16 else format_of(p.dtype, p.precision)


KERNELS = (*itertools.starmap(AmxWinograd, pairs(SQUARES, ROWS)),)
