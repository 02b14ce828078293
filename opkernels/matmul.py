"""Multiply two arrays of matrices, as `np.matmul` does. Both are given at run time.

>>> import numpy as np
>>> a, b = np.float32([[1, 2]]), np.float32([[1, 1], [1, -1]])
>>> op((a, b), Param(scale=10))
array([[ 30., -10.]], dtype=float32)
>>> plan([(8, 2, 400, 32), (2, 400, 32)], "float32", Param(transpose_b=True)).out_shape
(8, 2, 400, 400)
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.integers import wholes
from opkernels._core.param import BaseParam, one_of, real
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import gemm
from opkernels._kernels.gemm.problem import Problem
from opkernels._kernels.strided import checked_cast
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param describes `scale * (a @ b)`, for a `src` of `(a, b)` in one dtype.

    The last two axes of an operand are its matrix, and the others broadcast. A 1-D operand is a
    vector, and has no axis in the result. Products are summed and scaled in float32.

    transpose_a, transpose_b: True swaps the operand's last two axes, and a sequence of axes
        permutes it as `np.transpose` does. Neither makes a copy.
    precision: "exact", or "fast" to let float32 use TF32, or about 15 bits on AMX.
    dtype: the result's dtype, by default that of the operands.

    >>> Param(transpose_b=True, scale=0.125, dtype="float32").dtype
    'float32'
    """

    transpose_a: bool | tuple[int, ...]
    transpose_b: bool | tuple[int, ...]
    scale: float
    precision: str
    dtype: str | None

    def __init__(
        self,
        *,
        transpose_a: bool | Sequence[int] = False,
        transpose_b: bool | Sequence[int] = False,
        scale: float = 1,
        precision: str = "exact",
        dtype: Any = None,
    ) -> None:
        if not abs(real("scale", scale)) <= float(dtypes.FLOAT32.limits.max):
            raise ValueError(f"scale must be finite in float32, not {scale}")
        self._freeze(
            transpose_a=_transposition("transpose_a", transpose_a),
            transpose_b=_transposition("transpose_b", transpose_b),
            scale=float(scale),
            precision=one_of("precision", precision, ("exact", "fast")),
            dtype=checked_cast(dtype),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        orders = self.transpose_a, self.transpose_b
        return rank > 2 and all(isinstance(order, bool) or order[0] == 0 for order in orders)

    def _problem(self, a: TensorSpec, b: TensorSpec) -> Problem:
        if a.dtype != b.dtype:
            raise TypeError(f"a and b must have one dtype, not {a.dtype} and {b.dtype}")
        axes = _axes("a", a.shape, self.transpose_a), _axes("b", b.shape, self.transpose_b)
        return Problem(a, b, *axes, self.scale, dtypes.of(self.dtype or a.dtype), self.precision)


def _transposition(name: str, value: Any) -> bool | tuple[int, ...]:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
        raise TypeError(f"{name} must be True, False or a sequence of axes, not {value!r:.60}")
    order = tuple(axis + len(value) * (axis < 0) for axis in wholes(name, value, -math.inf))
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"{name} must name each axis once, not be {tuple(value)}")
    return order


def _axes(name: str, shape: Shape, transposition: bool | tuple[int, ...]) -> Shape:
    if isinstance(transposition, bool):
        axes = tuple(range(len(shape)))
        return axes[:-2] + axes[-2:][::-1] if transposition else axes
    if len(transposition) != len(shape):
        raise ValueError(
            f"{name} must have the {len(transposition)} axes of transpose_{name}, not shape {shape}"
        )
    return transposition


_OPERATOR = register(Operator(__name__, Param, gemm.KERNELS, inputs=(Input("a"), Input("b"))))
op, plan = _OPERATOR.entry_points()
