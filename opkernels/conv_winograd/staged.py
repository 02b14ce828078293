"""Run Winograd in three launches: the input transform, the best GEMM and the output transform.

The transformed tiles are float32 for every source dtype, since float16 would overflow and break
the error bound. The GEMM sees them as one row of pixels in a 1×1 convolution, which has a group
for each point of the transformed tile and each group of the layer.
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
        """Return the GEMM problem for a batch of tiles that fits in `room` bytes.

        `ins` and `outs` are a group's input and output channel counts after padding.
        """
        groups = self.points * p.groups
        masks = p.groups * ins  # Each channel of a tile has a mask of its NaNs, of up to 4 bytes.
        row = Axis(stages.batch_of(self._tiles(p), 4 * (groups * (ins + outs) + masks), room))
        return Problem(1, Axis(1), row, groups, ins, outs, FLOAT32, "NHWC", None, precision)

    def _inner_param(self, p: Problem, param: Param, inner: Problem) -> Param:
        def transform() -> Param:
            weight = np.zeros((self.points, p.groups, inner.group_out, inner.group_in), np.float32)
            weight[:, :, : p.group_out, : p.group_in] = self._transformed_weight(p, param)
            weight = weight.reshape(-1, inner.group_in, 1, 1)
            return Param(weight, groups=inner.groups, layout="NHWC", precision=inner.precision)

        return param._pack((self, p.dtype), transform)
