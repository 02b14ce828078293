"""Apply one function to floats, integers or booleans that broadcast together.

>>> import numpy as np
>>> op((np.int64([7, -7, 2**53 + 1]), np.int64([2])), Param("divide")).tolist()
[3, -3, 4503599627370496]
>>> plan([(2, 3), (3,)], "float32", Param("less")).out_shape
(2, 3)
"""

from typing import Any

from opkernels._core import dtypes, layouts, ufuncs
from opkernels._core.dtypes import BOOL, FLOAT32
from opkernels._core.param import BaseParam, one_of
from opkernels._core.tensor import TensorSpec
from opkernels._core.ufuncs import UFUNCS
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import SOURCE_DTYPES, Problem, broadcast
from opkernels._runtime.interop import dtype_of
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param names one of the functions that docs/operators.md lists.

    The operands are floats of any dtypes, or integers or booleans of one dtype. "where" takes its
    boolean condition before them.

    dtype: the result's dtype. The default is bool for a comparison, and otherwise that of the first
        operand. Only "cast" can turn floats into integers, or integers into floats.

    >>> Param("cast", dtype="int32")
    Param(function='cast', dtype='int32')
    """

    function: str
    dtype: str | None

    def __init__(self, function: str, *, dtype: Any = None) -> None:
        name = None if dtype is None else dtype_of(dtype).name
        self._freeze(
            function=one_of("function", function, ufuncs.NAMES),
            dtype=one_of("dtype", name, (None, *SOURCE_DTYPES)),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, *sources: TensorSpec) -> Problem:
        name, definition = self.function, UFUNCS[self.function]
        if len(sources) != definition.arity:
            raise ValueError(f"{name!r} takes {definition.arity} arrays, not {len(sources)}")
        given = [source.dtype for source in sources]
        if name == "where" and (condition := given.pop(0)) != BOOL:
            raise TypeError(f"the condition of 'where' must have dtype bool, not {condition}")
        if len({FLOAT32 if dtype.is_float else dtype for dtype in given}) > 1:
            raise TypeError(f"{name!r} cannot mix {' and '.join(given)}")
        if not definition.formula(own := given[0]):
            raise TypeError(f"{name!r} cannot take {own}")
        usual = BOOL if definition.gives_bool else own
        result = dtypes.of(self.dtype or usual)
        if name != "cast" and result != usual and not (result.is_float and usual.is_float):
            raise TypeError(f"{name!r} of {own} gives {usual}, not {result}")
        if own.is_float and result.kind in "iu":
            name = ufuncs.truncation(result)
        copy = broadcast([source.shape for source in sources])
        operands = tuple(TensorSpec(source.shape, source.dtype) for source in sources)
        return Problem(operands, (TensorSpec(copy.sizes, result),), (copy,), ufunc=name)


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.SOURCES, layout=layouts.any_order)
)
op, plan = _OPERATOR.entry_points()
