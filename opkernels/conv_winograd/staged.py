"""Winograd in three launches: a transform, the device's best GEMM, and the inverse transform.

The transformed tiles are float32 whatever the source, since float16 would overflow and lose the
bound. They are a row of pixels to the GEMM, which sees a 1×1 layer with a group for each point.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels.conv import packing, stages
from opkernels.conv.param import Param
from opkernels.conv.problem import Axis, Problem
from opkernels.conv_winograd import matrices
from opkernels.conv_winograd.filtering import Filtering
from opkernels.runtime.integers import ceil_div


@dataclass(frozen=True, repr=False)
class Staged(Filtering):
    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if self._tiles(problem) >= 2**30:
            return "it takes fewer than 2**30 tiles"
        return super().refusal(problem, traits)

    def _grid(self, p: Problem) -> tuple[int, int]:
        """An image's tiles, across and down."""
        return ceil_div(p.x.out, self.x.outputs), ceil_div(p.y.out, self.y.outputs)

    def _defines(self, inverse: bool) -> dict[str, object]:
        """For the build of a transform."""
        y, x = self.y, self.x
        down, across = (
            matrices.output_matrix(f.inputs, f.outputs)
            if inverse
            else matrices.input_matrix(f.inputs)
            for f in (y, x)
        )
        return {
            "INVERSE": inverse, "TILE_ROWS": y.outputs, "TILE_COLUMNS": x.outputs,
            "POINT_ROWS": y.inputs, "POINT_COLUMNS": x.inputs,
            "DOWN": tuple(map(tuple, down.tolist())), "ACROSS": tuple(map(tuple, across.tolist())),
        }  # fmt: skip

    def _products(
        self, p: Problem, ins: int, outs: int, precision: str, room: float = float("inf")
    ) -> Problem:
        """Of a batch of tiles that fits in `room` bytes, with a group's channels filled up."""
        groups = self.points * p.groups
        row = Axis(stages.batch_of(self._tiles(p), 4 * groups * (ins + outs), room))
        single = np.dtype(np.float32)
        return Problem(1, Axis(1), row, groups, ins, outs, single, "NHWC", None, precision)

    def _inner_param(self, p: Problem, param: Param, inner: Problem) -> Param:
        def transform() -> Param:
            taps = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps)
            weight = np.zeros((self.points, p.groups, inner.group_out, inner.group_in), np.float32)
            with np.errstate(over="ignore"):
                weight[:, :, : p.group_out, : p.group_in] = self._transformed(
                    taps.transpose(1, 2, 0)
                ).reshape(self.points, p.groups, p.group_out, p.group_in)
            weight = weight.reshape(-1, inner.group_in, 1, 1)
            return Param(weight, groups=inner.groups, layout="NHWC", precision=inner.precision)

        return param._pack((self, p.dtype), transform)
