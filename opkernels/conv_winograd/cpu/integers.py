"""This module launches Winograd for quantised layers, with the routines of integer_transform.py."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import LANES, Traits
from opkernels._backends.host import aligned_empty
from opkernels._core.dtypes import INT16, UINT8
from opkernels._core.geometry import Axis
from opkernels._core.integers import even_part, round_up
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.cpu import costs
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.cpu.abi import TileAxis
from opkernels.conv_winograd.cpu.launcher import SHEET, SLAB, Products, Winograd
from opkernels.conv_winograd.filtering import tiling
from opkernels.conv_winograd.matrices import Filter

# This is 24 times G, with its rows divided by 2, 4, 4, 1, 1 and 8.
WEIGHT_MATRIX = np.array([[3, 0, 0], [-1, -1, -1], [-1, 1, -1], [1, 2, 4], [1, -2, 4], [0, 0, 3]])
MODULE = "opkernels.conv_winograd.cpu.integer_transform"


@dataclass(frozen=True, repr=False)
class IntegerWinograd(Winograd):
    dtypes, staged = (UINT8,), INT16

    @property
    def name(self) -> str:
        return super().name.replace("winograd", "winograd_integer")

    @property
    def tile(self) -> tuple[int, int, int]:
        return 6 * self.x.outputs, SHEET, 2 * SLAB

    def packing_cost(self, problem: Problem) -> None:
        return None

    def refusal(self, problem: Problem, traits: Traits) -> str | None:
        reason = super().refusal(problem, traits)
        return reason or (None if problem.short_sums else "its sums must stay below 2**25")

    def _products(self, p: Problem, isa: str) -> Products:
        how, slab = super()._products(p, isa), even_part(p.group_in, 2 * SLAB, 2 * LINE)
        return how._replace(slab=slab, floats=0.5, cycles=how.cycles / 2)

    def _product_features(
        self, p: Problem, isa: str, how: Products, repeats: int
    ) -> costs.Features:
        wide = super()._product_features(p, isa, how, repeats)
        pairs = wide.products / (2 if isa.startswith("avx") else 1)  # Only x86 multiplies pairs.
        # These products are so quick that they hide little of the wait for the weights.
        weights = p.groups * self.points * p.group_in * p.group_out
        far = 3 * costs.weight_features(weights * how.floats, 1, 1).far
        return wide._replace(products=0, pairs=pairs, loads=wide.loads / 2, far=far)

    def _axes(self, p: Problem, isa: str) -> tuple[TileAxis, TileAxis]:
        def along(axis: Axis, is_last: bool) -> TileAxis:
            forward = compiler.function(f"{MODULE}:forward", LANES[isa])
            inverse = compiler.function(f"{MODULE}:inverse", LANES[isa], is_last)
            return TileAxis(6, 4, *tiling(axis, self.x), forward, inverse)

        return along(p.y, True), along(p.x, False)

    def _pack(self, p: Problem, param: Param, how: Products) -> np.ndarray:
        """Return the weights as (groups, panels, points, pairs of channels, tile width, 2)."""
        outs, ins = round_up(p.group_out, how.width), round_up(p.group_in, 2)
        taps = np.zeros((9, p.groups, outs, ins), np.int16)
        taps[..., : p.group_out, : p.group_in] = np.moveaxis(packing.rounded_weight(p, param), 3, 0)
        taps = taps.reshape(3, 3, p.groups, -1, how.width, ins // 2, 2).swapaxes(4, 5).copy()
        packed = aligned_empty((*taps.shape[2:4], self.points, *taps.shape[4:]), np.int16)
        for i, down in enumerate(WEIGHT_MATRIX.tolist()):
            row: Any = sum(factor * each for factor, each in zip(down, taps, strict=True))
            for j, across in enumerate(WEIGHT_MATRIX.tolist()):
                packed[:, :, 6 * i + j] = sum(f * each for f, each in zip(across, row, strict=True))
        return packed


KERNELS = (IntegerWinograd(Filter(4, 3), Filter(4, 3)),)
