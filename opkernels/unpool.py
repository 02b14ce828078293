"""Invert max pooling: values go back where their maxima were, and the rest is zero.

>>> import numpy as np
>>> values, indices = np.float32([4, 5]).reshape(1, 1, 1, 2), np.int64([4, 2]).reshape(1, 1, 1, 2)
>>> op((values, indices), Param(2))[0, 0]
array([[0., 0., 5., 0.],
       [4., 0., 0., 0.]], dtype=float32)
>>> plan([(1, 8, 4, 4)] * 2, "float32", Param(2)).out_shape
(1, 8, 8, 8)
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import layouts
from opkernels._core.dtypes import INT64
from opkernels._core.geometry import Axis, Pair, explicit_padding
from opkernels._core.integers import pair
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, one_of
from opkernels._core.tensor import TensorSpec
from opkernels._kernels import window
from opkernels._kernels.window.problem import Problem, Table, checked_area
from opkernels._runtime.operator import Input, Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(MapsParam):
    """This immutable Param takes the settings of the `pool` to invert.

    out_size: (h, w) of the array that was pooled; by default the smallest that holds every window.

    `src` is the pooled values and their indices. An index outside its own window is ignored. If two
    indices are equal, the later value wins.

    >>> Param(2).size
    (2, 2)
    """

    size: Pair
    stride: Pair
    padding: tuple[Pair, Pair]
    out_size: Pair | None
    layout: str

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        padding: Any = 0,
        out_size: Sequence[int] | None = None,
        layout: str = "NCHW",
    ) -> None:
        self._freeze(
            size=pair("size", size, 1),
            stride=pair("stride", size if stride is None else stride, 1),
            padding=explicit_padding(padding),
            out_size=None if out_size is None else pair("out_size", out_size, 1),
            layout=one_of("layout", layout, LAYOUTS),
        )

    def _problem(self, src: TensorSpec, indices: TensorSpec) -> Problem:
        if src.shape != indices.shape:
            shapes = src.shape, indices.shape
            raise ValueError(f"src must be values and indices of one shape, not of shapes {shapes}")
        maps = Maps.of(src.shape, self.layout)
        y, x = (
            Axis.transposed(maps[2 + i], self.size[i], self.stride[i], 1, self.padding[i])
            for i in (0, 1)
        )
        height, width = self.out_size or (y.size, x.size)
        if min(height, width) < 1:
            raise ValueError(f"padding {self.padding} leaves nothing of the result")
        area, tables = checked_area(height, width), []
        for axis, inputs, size, step in (y, maps.height, height, width), (x, maps.width, width, 1):
            present, pixels, _ = axis._replace(size=size).readers(inputs)
            tables.append(Table.of(present, pixels, numbers=np.arange(size)[:, None] * step))
        return Problem.over("match", maps, src.dtype, self.layout, *tables, area=area)


_INPUTS = [Input("values"), Input("indices", (INT64,))]
_OPERATOR = register(
    Operator(__name__, Param, window.KERNELS, inputs=_INPUTS, layout=layouts.channels_last)
)
op, plan = _OPERATOR.entry_points()
