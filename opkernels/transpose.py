"""Copy an array into a dense array with its axes permuted.

>>> import numpy as np
>>> op(np.zeros((1, 3, 4, 5), np.float32), Param((0, 2, 3, 1), dtype="float16")).shape
(1, 4, 5, 3)
>>> plan((4, 10), "float32", Param((1, 0))).out_shape
(10, 4)
"""

import math
from collections.abc import Sequence
from typing import Any

from opkernels._core.integers import wholes
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import Copy, Problem, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param permutes as `np.transpose` does: result axis i is axis `axes[i]`.

    dtype: the result's dtype, by default that of `src`. If it is given, `src` may also be uint8.

    >>> Param((1, 0))
    Param(axes=(1, 0), dtype=None)
    """

    axes: tuple[int, ...]
    dtype: str | None

    def __init__(self, axes: Sequence[int], *, dtype: Any = None) -> None:
        order = wholes("axes", axes, -math.inf)
        order = tuple(axis + len(order) * (axis < 0) for axis in order)
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"axes must name each axis once, not be {tuple(axes)}")
        self._freeze(axes=order, dtype=strided.checked_cast(dtype))

    def _keeps_images_apart(self, rank: int) -> bool:
        return not self.axes or self.axes[0] == 0

    def _problem(self, src: TensorSpec) -> Problem:
        shape = src.shape
        if len(shape) != len(self.axes):
            raise ValueError(f"src must have {len(self.axes)} axes, as axes has, not shape {shape}")
        sizes = tuple(shape[axis] for axis in self.axes)
        copy = Copy(
            sizes, (StridedView.through(sizes), StridedView.through(shape).along(self.axes))
        )
        return strided.problem([src], [sizes], [copy], self.dtype)


_OPERATOR = register(Operator(__name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE))
op, plan = _OPERATOR.entry_points()
