"""Apply max or average pooling, or find the indices of the maxima.

>>> import numpy as np
>>> x = np.float32([[1, 2, 5, 3], [4, 0, 1, 1]]).reshape(1, 1, 2, 4)
>>> op(x, Param("max", 2)).ravel(), op(x, Param("argmax", 2)).ravel()
(array([4., 5.], dtype=float32), array([4, 2]))
>>> plan((1, 8, 9, 9), "float32", Param("max", 3, stride=2)).out_shape
(1, 8, 4, 4)
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes, layouts
from opkernels._core.geometry import Axis, Pair, checked_padding
from opkernels._core.integers import ceil_div, pair
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, flag, one_of
from opkernels._core.quantised import Arithmetic
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import reduce, window
from opkernels._kernels.reduce.problem import Problem as Reduction
from opkernels._kernels.strided import checked_cast
from opkernels._kernels.window.problem import Problem, Table, checked_area
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]

_MAX_CACHED_TAPS = 4096


class Param(MapsParam):
    """This immutable Param describes a window that slides over each plane, as in PyTorch and ONNX.

    kind: "max", "average", or "argmax": the int64 index of the first maximum. As in ONNX, it
        counts through all of `src` in NCHW order, whatever the layout.
    size: an int or (h, w). None is global pooling.
    stride: by default `size`. `padding`, `dilation` and `layout` are as in `conv2d`.
    ceil_mode: a last window may overhang the padding, if it starts before the end of `src`.
    count_padding: an average counts the padding as zeros, though never the overhang.
    column_major: within a plane, indices count down the columns.
    dtype: the dtype of a maximum or an average, by default that of `src`.

    >>> Param("max", 3, stride=2).stride
    (2, 2)
    """

    kind: str
    size: Pair | None
    stride: Pair
    padding: tuple[Pair, Pair] | str
    dilation: Pair
    ceil_mode: bool
    count_padding: bool
    column_major: bool
    layout: str
    dtype: str | None
    arithmetic: Arithmetic | None = None  # Only networks set this, for uint8. See `Problem`.

    def __init__(
        self,
        kind: str,
        size: int | Sequence[int] | None = None,
        *,
        stride: int | Sequence[int] | None = None,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
        column_major: bool = False,
        layout: str = "NCHW",
        dtype: Any = None,
    ) -> None:
        sides = None if size is None else pair("size", size, 1)
        self._freeze(
            kind=one_of("kind", kind, ("max", "average", "argmax")),
            size=sides,
            stride=(sides or (1, 1)) if stride is None else pair("stride", stride, 1),
            padding=checked_padding(padding),
            dilation=pair("dilation", dilation, 1),
            ceil_mode=flag("ceil_mode", ceil_mode),
            count_padding=flag("count_padding", count_padding),
            column_major=flag("column_major", column_major),
            layout=one_of("layout", layout, LAYOUTS),
            dtype=checked_cast(dtype),
        )
        if kind == "argmax" and dtype is not None:
            raise ValueError(f'"argmax" gives int64 indices, so dtype must be None, not {dtype!r}')
        if size is None and (self.padding, self.dilation) != (((0, 0), (0, 0)), (1, 1)):
            raise ValueError("global pooling takes no padding or dilation: give a size")

    def _keeps_images_apart(self, rank: int) -> bool:
        return self.kind != "argmax"  # Its indices count through the whole batch.

    def _problem(self, src: TensorSpec) -> Problem | Reduction:
        maps = Maps.of(src.shape, self.layout)
        if self.size is None and self.kind != "argmax" and src.dtype != dtypes.UINT8:
            axes = self.layout.index("H"), self.layout.index("W")
            return Reduction.of("max" if self.kind == "max" else "mean", src, axes, self.dtype)
        steps = (1, maps.height) if self.column_major else (maps.width, 1)
        y, x = map(self._table, (0, 1), maps[2:], steps)
        return Problem.over(
            "sum" if self.kind == "average" else self.kind, maps, src.dtype, self.layout, y, x,
            area=checked_area(*maps[2:]) if self.kind == "argmax" else 0,
            fill=-np.inf if self.kind == "max" else 0,
            result_dtype=None if self.dtype is None else dtypes.of(self.dtype),
            arithmetic=self.arithmetic,
        )  # fmt: skip

    def _result_shape(self, shapes: Sequence[Shape]) -> Shape | None:
        is_global = self.size is None and self.kind != "argmax" and self.layout == "NCHW"
        return (*shapes[0][:2], 1, 1) if is_global and all(shapes[0]) else None

    def _table(self, i: int, size: int, index_step: int) -> Table:
        axis = Axis(size, self.size[i] if self.size else size, self.stride[i], self.dilation[i])
        axis = axis.with_padding(self.padding if self.padding == "same" else self.padding[i])
        outputs = axis.out
        if self.ceil_mode:
            outputs = ceil_div(axis.padded - axis.reach, axis.stride) + 1
            outputs -= (outputs - 1) * axis.stride >= axis.before + size
        if outputs < 1:
            raise ValueError(
                f"src is {axis.padded} pixels {('high', 'wide')[i]} with its padding, and must be"
                f" at least as large as the window with its dilation, {axis.reach}"
            )
        make = _small_table if outputs * axis.taps <= _MAX_CACHED_TAPS else _table
        return make(axis, outputs, self.kind, self.count_padding, index_step)


def _table(axis: Axis, outputs: int, kind: str, count_padding: bool, index_step: int) -> Table:
    at = axis.reads(outputs)
    present = (at >= 0) & (at < axis.size)
    if kind != "average":
        return Table.of(present, at, numbers=at * index_step if kind == "argmax" else 1)
    counted = at < axis.size + axis.after if count_padding else present
    return Table.of(present, at, numbers=counted.sum(1, keepdims=True))


_small_table = functools.lru_cache(32)(_table)  # A network asks for each table in both layouts.


_KERNELS = (*window.KERNELS, *reduce.KERNELS)
_OPERATOR = register(
    Operator(__name__, Param, _KERNELS, inputs=window.SOURCE, layout=layouts.channels_last)
)
op, plan = _OPERATOR.entry_points()
