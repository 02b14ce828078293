"""Repeat an array along each of its axes.

>>> import numpy as np
>>> op(np.float32([[1, 2]]), Param((1, 2)))
array([[1., 2., 1., 2.]], dtype=float32)
>>> plan((4, 10), "float32", Param((2, 1))).out_shape
(8, 10)
"""

from collections.abc import Sequence

from opkernels._core.integers import wholes
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided import Copy, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param repeats as `np.tile` does: axis i is repeated `repeats[i]` times.

    >>> Param([1, 2])
    Param(repeats=(1, 2))
    """

    repeats: tuple[int, ...]

    def __init__(self, repeats: Sequence[int]) -> None:
        self._freeze(repeats=wholes("repeats", repeats, 0))

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> strided.Problem:
        if len(src.shape) != len(self.repeats):
            raise ValueError(f"src must have {len(self.repeats)} axes, not shape {src.shape}")
        pairs = list(zip(self.repeats, src.shape, strict=True))
        # Each axis splits in two: which repetition, and the position within it.
        box = tuple(size for pair in pairs for size in pair)
        # A step of 0 reads the same elements for every repetition.
        steps = tuple(s for step in StridedView.through(src.shape).steps for s in (0, step))
        copy = Copy(box, (StridedView.through(box), StridedView(0, steps)))
        return strided.problem([src], [tuple(n * size for n, size in pairs)], [copy])


def _layout(param: Param, order: Shape) -> tuple[Param, Shape]:
    return param._replace(repeats=tuple(param.repeats[axis] for axis in order)), order


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE, layout=_layout)
)
op, plan = _OPERATOR.entry_points()
