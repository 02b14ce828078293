"""Copy a slice of an array into a dense array.

>>> import numpy as np
>>> op(np.float32([[1, 2, 3], [4, 5, 6]]), Param(np.s_[1:, ::-2]))
array([[6., 4.]], dtype=float32)
>>> plan((4, 10), "float32", Param(np.s_[:, 2:8])).out_shape
(4, 6)
"""

import itertools
import math
from typing import Any

from opkernels._core.integers import is_sequence, whole
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import Copy, Problem, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


_Range = tuple[int | None, ...]


class Param(BaseParam):
    """This immutable Param holds a slice for each leading axis, such as `np.s_[:, 2:8]`.

    >>> import numpy as np
    >>> Param(np.s_[:, 2:8])
    Param(index=((None, None, None), (2, 8, None)))
    """

    index: tuple[_Range, ...]

    def __init__(self, index: Any) -> None:
        self._freeze(index=tuple(map(_range, index if is_sequence(index) else [index])))

    def _keeps_images_apart(self, rank: int) -> bool:
        return not self.index or not any(self.index[0])

    def _problem(self, src: TensorSpec) -> Problem:
        shape = src.shape
        if len(self.index) > len(shape):
            raise ValueError(f"src must have at least {len(self.index)} axes, not shape {shape}")
        index = itertools.chain(self.index, itertools.repeat((None,)))
        kept = [range(size)[slice(*part)] for size, part in zip(shape, index, strict=False)]
        sizes, steps = tuple(map(len, kept)), [r.step if len(r) > 1 else 1 for r in kept]
        views = (
            StridedView.through(sizes),
            StridedView.through(shape, [r.start for r in kept], steps),
        )
        return strided.problem([src], [sizes], [Copy(sizes, views)])


def _range(part: Any) -> _Range:
    if not isinstance(part, slice):
        raise TypeError(f"index must hold only slices, as np.s_[:, 2:8] does, not {part!r:.60}")
    if part.step == 0:
        raise ValueError("a slice's step must not be 0")
    bounds = part.start, part.stop, part.step
    return tuple(None if n is None else whole("a slice's bound", n, -math.inf) for n in bounds)


def _layout(param: Param, order: Shape) -> tuple[Param, Shape]:
    index = (*param.index, *[(None,)] * len(order))
    return param._replace(index=tuple(index[axis] for axis in order)), order


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE, layout=_layout)
)
op, plan = _OPERATOR.entry_points()
