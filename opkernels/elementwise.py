"""A chain of functions over arrays that broadcast together, in one pass.

>>> import numpy as np
>>> x, scale = np.float32([[1, -2], [3, 4]]), np.float32([10, 100])
>>> op((x, scale), Param("multiply", ("add", 1), "relu"))
array([[ 11.,   0.],
       [ 31., 401.]], dtype=float32)
>>> plan([(2, 3), (3,)], "float32", Param("add", "relu")).out_shape
(2, 3)
"""

from typing import Any

import numpy as np

from opkernels._core.device import Shape, steps_of
from opkernels._core.param import BaseParam, one_of, real
from opkernels._kernels import strided
from opkernels._kernels.strided import problem as moves
from opkernels._kernels.strided.problem import (
    BINARY,
    UNARY,
    Copy,
    ElementwiseOp,
    Problem,
    StridedView,
)
from opkernels._runtime.operator import Operator, entry_points

__all__ = ["Param", "op", "plan"]

_NAMES = (*BINARY[:-1], *UNARY, "relu", "clip")


class Param(BaseParam):
    """Functions that the first array of `src` goes through in turn, in float32. Immutable.

    Of one argument: "relu", "sigmoid", "tanh", "silu", "hard_swish", "exp", "sqrt", "abs",
        "reciprocal", "log", and ("clip", low, high).
    Of two: "add", "subtract", "multiply", "divide", "maximum", "minimum" and "prelu". The name
        alone takes the next array of `src`, and (name, number) takes that number.
    dtype: of the result, if it is not that of `src`, which may then be uint8 too.

    >>> Param(("multiply", 2), "relu", dtype="float16").dtype
    'float16'
    """

    chain: tuple[ElementwiseOp, ...]
    dtype: str | None

    def __init__(self, *functions: str | tuple[Any, ...], dtype: Any = None) -> None:
        chain = tuple(link for function in functions for link in _links(function))
        arrays = 1 + sum(link.takes_source for link in chain)
        if len(chain) > moves.MAX_CHAIN_LENGTH or arrays > moves.MOST_SOURCES:
            raise ValueError(
                f"a chain may have {moves.MAX_CHAIN_LENGTH} functions (clip is two) over"
                f" {moves.MOST_SOURCES} arrays, not {len(chain)} over {arrays}"
            )
        self._freeze(chain=chain, dtype=moves.checked_dtype(dtype))

    def _problem(self, shapes: tuple[Shape, ...], dtype: np.dtype) -> Problem:
        if len(shapes) != (wanted := 1 + sum(link.takes_source for link in self.chain)):
            raise ValueError(f"src must be {wanted} arrays for these functions, not {len(shapes)}")
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            given = " and ".join(map(str, shapes))
            raise ValueError(f"the arrays of src must broadcast together; {given} do not") from None
        views = [StridedView.through(shape)]
        for source, own in enumerate(shapes):
            steps = (step * (size > 1) for step, size in zip(steps_of(own), own, strict=True))
            views.append(StridedView(0, (*[0] * (len(shape) - len(own)), *steps), source))
        return moves.problem(
            shapes, dtype, shape, [Copy(shape, tuple(views), self.chain)], self.dtype
        )


def _links(function: Any) -> list[ElementwiseOp]:
    name, *given = function if isinstance(function, tuple | list) and function else [function]
    one_of("a function", name, _NAMES)
    values = [real(f"the number after {name!r}", value) for value in given if value is not None]
    if len(values) not in ((2,) if name == "clip" else (0, 1) if name in BINARY else (0,)):
        raise ValueError(f"{name!r} cannot take {len(values)} numbers, as in {function!r}")
    if name == "clip":
        return [ElementwiseOp("maximum", values[0]), ElementwiseOp("minimum", values[1])]
    return [ElementwiseOp("maximum", 0.0) if name == "relu" else ElementwiseOp(name, *values)]


op, plan = entry_points(Operator(__name__, Param, strided.KERNELS))
