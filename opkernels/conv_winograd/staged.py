"""Winograd in three launches: a transform, the device's best GEMM, and the inverse transform.

The transformed tiles are float32 whatever the source, since float16 would overflow and lose the
bound. They are a row of pixels to the GEMM, which sees a 1×1 layer with a group for each point.
"""

from dataclasses import dataclass

import numpy as np

from opkernels._core.dtypes import FLOAT32
from opkernels._core.geometry import Axis
from opkernels._kernels.conv import stages
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels.conv_winograd.filtering import Filtering


@dataclass(frozen=True, repr=False)
class Staged(Filtering):
    def _products(
        self, p: Problem, ins: int, outs: int, precision: str, room: float = float("inf")
    ) -> Problem:
        """Of a batch of tiles that fits in `room` bytes, with a group's channels filled up."""
        groups = self.points * p.groups
        row = Axis(stages.batch_of(self._tiles(p), 4 * groups * (ins + outs), room))
        return Problem(1, Axis(1), row, groups, ins, outs, FLOAT32, "NHWC", None, precision)

    def _inner_param(self, p: Problem, param: Param, inner: Problem) -> Param:
        def transform() -> Param:
            weight = np.zeros((self.points, p.groups, inner.group_out, inner.group_in), np.float32)
            weight[:, :, : p.group_out, : p.group_in] = self._transformed_weight(p, param)
            weight = weight.reshape(-1, inner.group_in, 1, 1)
            return Param(weight, groups=inner.groups, layout="NHWC", precision=inner.precision)

        return param._pack((self, p.dtype), transform)
