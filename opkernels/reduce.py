"""Reduce an array over any of its axes, which stay in the result with a size of 1.

>>> import numpy as np
>>> op(np.float32([[3, 4], [5, 12]]), Param("l2", 1))
array([[ 5.],
       [13.]], dtype=float32)
>>> plan((2, 3, 4), "int64", Param("max", (0, 2))).out_shape
(1, 3, 1)
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from opkernels._core.integers import axis_of, whole
from opkernels._core.param import BaseParam, one_of
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels.reduce import KERNELS
from opkernels._kernels.reduce.problem import KINDS, Problem
from opkernels._kernels.reduce.reference import Reference
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param describes one of ONNX's reductions.

    kind: "sum", "mean", "max", "min", "prod", "l1", "l2", "sum_square", "log_sum" or "log_sum_exp".
        int32 and int64 have all but the last, rounded towards zero. Booleans have "max" and "min".
    axes: one axis or several. None is all of them.
    dtype: for floats, the result's dtype, by default that of `src`.

    >>> Param("mean", (1, 2))
    Param(kind='mean', axes=(1, 2), dtype=None)
    """

    kind: str
    axes: tuple[int, ...] | None
    dtype: str | None

    def __init__(
        self, kind: str, axes: int | Sequence[int] | None = None, *, dtype: Any = None
    ) -> None:
        given = axes if isinstance(axes, Iterable) else [axes]
        self._freeze(
            kind=one_of("kind", kind, tuple(KINDS)),
            axes=None if axes is None else tuple(whole("each axis", a, -math.inf) for a in given),
            dtype=checked_cast(dtype),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axes is not None and all(axis % rank for axis in self.axes)

    def _problem(self, src: TensorSpec) -> Problem:
        return Problem.of(self.kind, src, self._axes(len(src.shape)), self.dtype)

    def _axes(self, rank: int) -> list[int]:
        axes = [axis_of(axis, rank) for axis in (range(rank) if self.axes is None else self.axes)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axes must not repeat, as {self.axes} do")
        return axes


def _as_stored(param: Param, order: Shape) -> tuple[Param, Shape]:
    return param._replace(axes=tuple(sorted(map(order.index, param._axes(len(order)))))), order


_INPUTS = [Input(dtypes=Reference.dtypes)]
_OPERATOR = register(Operator(__name__, Param, KERNELS, inputs=_INPUTS, layout=_as_stored))
op, plan = _OPERATOR.entry_points()
