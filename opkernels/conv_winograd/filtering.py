"""This module has what all Winograd kernels share: names, tiles, limits and weight transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core.dtypes import FLOATS, DType
from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Kernel
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.layout import transformed
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.matrices import Filter, input_matrix, output_matrix

IDENTITY = Filter(1, 1)  # This leaves an axis untransformed.
SIZES = [(3, 3), (5, 5), (1, 3), (3, 1), (1, 5), (5, 1), (1, 7), (7, 1)]


def pairs(squares: Sequence[Filter], rows: Sequence[Filter]) -> list[tuple[Filter, Filter]]:
    """List (vertical, horizontal) filters. Each of `rows` gives both a 1×n and an n×1 pair."""
    return [(f, f) for f in squares] + [
        pair for f in rows for pair in ((IDENTITY, f), (f, IDENTITY))
    ]


def step_of(axis: Axis) -> int:
    """Return the distance between the pixels of a phase, which a dilated window stays within."""
    return axis.dilation if axis.taps > 1 else 1


def tiling(axis: Axis, f: Filter) -> tuple[int, int]:
    """Return an axis's phases, and the tiles in each."""
    return min(step_of(axis), axis.out), ceil_div(axis.out, f.outputs * step_of(axis))


@dataclass(frozen=True, repr=False)
class Filtering(Kernel):
    """This is the base class of Winograd kernels, which nest a 1-D filter for each axis."""

    y: Filter
    x: Filter
    dtypes = tuple[DType, ...](FLOATS)
    takes_volumes = takes_borders = folds_volumes = True
    takes_dilation = False  # Even if this is set, only channels-last layers may be dilated.

    @property
    def name(self) -> str:
        return f"winograd_{self.y.outputs}x{self.x.outputs}_{self.y.taps}x{self.x.taps}"

    @property
    def needs(self) -> dict[str, Any]:
        dilation = None if self.takes_dilation else 1
        return {"y": (self.y.taps, 1, dilation), "x": (self.x.taps, 1, dilation)}

    @property
    def points(self) -> int:
        return self.y.inputs * self.x.inputs

    def packing_cost(self, problem: Problem) -> float | None:
        return None

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        taps = problem.y.taps, problem.x.taps
        if taps not in SIZES:
            sizes = ", ".join(f"{h}×{w}" for h, w in SIZES)
            return f"Winograd takes kernels of {sizes}, not {taps[0]}×{taps[1]}"
        if not (problem.has_phases if self.takes_dilation else problem.dense):
            return "Winograd takes no stride or dilation, except a CPU's dilation in channels-last"
        if problem.guarded:
            return "Winograd is not as accurate as a direct sum"
        if taps != (self.y.taps, self.x.taps):
            return f"it is for {self.y.taps}×{self.x.taps} kernels, not {taps[0]}×{taps[1]}"
        # Taps that fall in the padding add to the rounding error but not to the result, and large
        # tiles have no margin left in the error bound.
        large = self.points > 36 or max(self.y.inputs, self.x.inputs) > 10
        if large and any(axis.size < axis.taps * step_of(axis) for axis in (problem.y, problem.x)):
            return "its tile is too large to be accurate on an image smaller than the kernel"
        return None

    @property
    def _sizes(self) -> dict[str, int]:
        """Return the output and input tile sizes, as macros for the device code."""
        return {
            "TILE_ROWS": self.y.outputs, "TILE_COLUMNS": self.x.outputs,
            "POINT_ROWS": self.y.inputs, "POINT_COLUMNS": self.x.inputs,
        }  # fmt: skip

    def _matrices(self, inverse: bool) -> list[tuple[tuple[float, ...], ...]]:
        """Return the vertical and horizontal B matrices (A if `inverse`), as tuples for macros."""
        both = (
            output_matrix(f.inputs, f.outputs) if inverse else input_matrix(f.inputs)
            for f in (self.y, self.x)
        )
        return [tuple(map(tuple, matrix.tolist())) for matrix in both]

    def _tiles(self, p: Problem) -> int:
        return p.batch * math.prod((*tiling(p.y, self.y), *tiling(p.x, self.x)))

    def _transformed_weight(self, p: Problem, param: Param) -> np.ndarray:
        """Return the transformed weights as a float32 array of (points, groups, out, in)."""
        taps = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps).transpose(1, 2, 0)
        with np.errstate(over="ignore"):
            single = transformed(taps, self.y.weight_matrix, self.x.weight_matrix).astype(
                np.float32
            )
        return single.reshape(self.points, p.groups, p.group_out, p.group_in)
