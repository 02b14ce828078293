"""Concatenate arrays along an axis.

>>> import numpy as np
>>> op((np.float32([[1], [2]]), np.float32([[3, 4], [5, 6]])), Param(axis=1))
array([[1., 3., 4.],
       [2., 5., 6.]], dtype=float32)
>>> plan([(2, 3), (2, 4)], "float32", Param(axis=1)).out_shape
(2, 7)
"""

import itertools
import math

from opkernels._core import layouts
from opkernels._core.integers import axis_of, whole
from opkernels._core.param import BaseParam
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import Copy, Problem, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param joins the arrays in `src`, whose shapes may differ only along `axis`.

    >>> Param(axis=1)
    Param(axis=1)
    """

    axis: int

    def __init__(self, axis: int) -> None:
        self._freeze(axis=whole("axis", axis, -math.inf))

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.axis % rank > 0

    def _problem(self, *sources: TensorSpec) -> Problem:
        shapes = [source.shape for source in sources]
        axis = axis_of(self.axis, len(shapes[0]))
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            given = " and ".join(map(str, shapes))
            raise ValueError(
                f"the arrays of src may differ only along axis {axis}, but their shapes are {given}"
            )
        *starts, total = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
        joined = (*shapes[0][:axis], total, *shapes[0][axis + 1 :])
        parts = [
            Copy(
                shape,
                (
                    StridedView.through(joined, [0] * axis + [at]),
                    StridedView.through(shape, array=i),
                ),
            )
            for i, (shape, at) in enumerate(zip(shapes, starts, strict=True))
        ]
        return strided.problem(sources, [joined], parts)


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.SOURCES, layout=layouts.along_axis)
)
op, plan = _OPERATOR.entry_points()
