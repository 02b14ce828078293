"""Apply a chain of elementwise functions, in one pass, to arrays that broadcast together.

>>> import numpy as np
>>> x, scale = np.float32([[1, -2], [3, 4]]), np.float32([10, 100])
>>> op((x, scale), Param("multiply", ("add", 1), "relu"))
array([[ 11.,   0.],
       [ 31., 401.]], dtype=float32)
>>> plan([(2, 3), (3,)], "float32", Param("add", "relu")).out_shape
(2, 3)
"""

from collections.abc import Sequence
from typing import Any

from opkernels._core import chains, layouts
from opkernels._core.chains import Chain
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Shape, TensorSpec, broadcast_shape
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import MAX_CHAIN_LENGTH, MAX_SOURCES, Problem, broadcast
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param applies functions in turn to the first array of `src`, in float32.

    Unary: "relu", "gelu", "silu", "exp" and the others that docs/operators.md lists, and
        ("clip", low, high).
    Binary: "add", "subtract", "multiply", "divide", "maximum", "minimum" and "prelu". The name
        alone takes the next array of `src`, and (name, number) takes that number.
    dtype: the result's dtype, by default that of the first array. If it is given, `src` may also be
        uint8. Arrays of float32 may stand among 16-bit ones.

    >>> Param(("multiply", 2), "relu", dtype="float16").dtype
    'float16'
    """

    chain: Chain
    dtype: str | None

    def __init__(self, *functions: str | tuple[Any, ...], dtype: Any = None) -> None:
        chain = tuple(op for function in functions for op in chains.parse(function))
        arrays = 1 + sum(op.takes_source for op in chain)
        if len(chain) > MAX_CHAIN_LENGTH or arrays > MAX_SOURCES:
            raise ValueError(
                f"a chain may have {MAX_CHAIN_LENGTH} functions (clip is two) over"
                f" {MAX_SOURCES} arrays, not {len(chain)} over {arrays}"
            )
        self._freeze(chain=chain, dtype=strided.checked_cast(dtype))

    def _result_shape(self, shapes: Sequence[Shape]) -> Shape:
        return broadcast_shape(shapes)

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, *sources: TensorSpec) -> Problem:
        shapes = [source.shape for source in sources]
        if len(shapes) != (wanted := 1 + sum(op.takes_source for op in self.chain)):
            raise ValueError(f"src must be {wanted} arrays for these functions, not {len(shapes)}")
        copy = broadcast(shapes, self.chain)
        return strided.problem(sources, [copy.sizes], [copy], self.dtype)


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.SOURCES, layout=layouts.any_order)
)
op, plan = _OPERATOR.entry_points()
