"""Normalise over the last axes, by the mean and variance, the root mean square, or a norm.

>>> import numpy as np
>>> op(np.float32([[1, 3], [10, 30]]), Param(scale=[1, 2], epsilon=0))
array([[-1.,  2.],
       [-1.,  2.]], dtype=float32)
>>> plan((2, 5, 96), "float32", Param(kind="rms")).out_shape
(2, 5, 96)
"""

import math
from typing import Any

import numpy as np

from opkernels._core.integers import axis_of, whole
from opkernels._core.param import BaseParam, one_of
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import norm
from opkernels._kernels.norm import problem
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param normalises over `axis` and all later axes, and then scales and shifts.

    scale, bias: arrays that broadcast to those axes.
    kind: "layer" is (x − mean) / √(variance + epsilon), and "rms" is x / √(mean(x²) + epsilon).
        "l2" and "l1" are x / max(‖x‖, epsilon), or 0 where that divisor is 0.
    dtype: the result's dtype, by default that of `src`.

    >>> Param(kind="l2", epsilon=1e-12).axis
    -1
    """

    scale: np.ndarray
    bias: np.ndarray
    kind: str
    axis: int
    epsilon: float
    dtype: str | None

    def __init__(
        self,
        scale: Any = 1,
        bias: Any = 0,
        *,
        kind: str = "layer",
        axis: int = -1,
        epsilon: float = 1e-5,
        dtype: Any = None,
    ) -> None:
        self._freeze(
            scale=problem.checked_numbers("scale", scale),
            bias=problem.checked_numbers("bias", bias),
            kind=one_of("kind", kind, problem.KINDS),
            axis=whole("axis", axis, -math.inf),
            epsilon=problem.checked_epsilon(epsilon),
            dtype=checked_cast(dtype),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axis % rank > 0

    def _problem(self, src: TensorSpec) -> problem.LayerProblem:
        row = src.shape[axis_of(self.axis, len(src.shape)) :]
        vectors = problem.per_column(row, scale=self.scale, bias=self.bias)
        dtype = problem.result_dtype(src, self.dtype)
        return problem.LayerProblem(src, dtype, self.epsilon, row, vectors, self.kind)


def _rows_last(param: Param, order: Shape) -> tuple[Param, Shape]:
    """Take the leading axes as they are stored, and the normalised ones last."""
    axis = param.axis % len(order)
    return param, (*(i for i in order if i < axis), *range(axis, len(order)))


_OPERATOR = register(Operator(__name__, Param, norm.LAYER_KERNELS, layout=_rows_last))
op, plan = _OPERATOR.entry_points()
