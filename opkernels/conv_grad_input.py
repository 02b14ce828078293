"""Compute a convolution's gradient with respect to its input, from that of its result.

>>> import numpy as np
>>> param = Param(np.full((1, 1, 2), 2.0), size=5, stride=2)
>>> op(np.float32([[[1, 10]]]), param)
array([[[ 2.,  2., 20., 20.,  0.]]], dtype=float32)
>>> plan((8, 1, 2), "float32", param).out_shape
(8, 1, 5)
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opkernels import conv_transpose
from opkernels._core.integers import per_axis
from opkernels._core.maps import joined_shape, split_shape
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.conv.param import Param as Convolution
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register
from opkernels.conv_transpose.param import Problem

__all__ = ["Param", "op", "plan"]


class Param(conv_transpose.Param):
    """This immutable Param has the settings of a convolution, as `conv2d.Param` takes them.

    size: the height and the width of the convolution's input, or its one size or three. With a
        stride, several sizes give one result.

    >>> import numpy as np
    >>> Param(np.ones((8, 3, 3, 3)), (32, 32), padding="same").size
    (32, 32)
    """

    size: Shape
    padding_mode: str
    precision: str

    def __init__(
        self,
        weight: Array,
        size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        precision: str = "exact",
        padding_mode: str = "zeros",
    ) -> None:
        layer = Convolution(
            weight, stride=stride, padding=padding, dilation=dilation, groups=groups, layout=layout,
            precision=precision, padding_mode=padding_mode,
        )  # fmt: skip
        self._freeze(**layer.__getstate__(), size=per_axis("size", size, 1, len(layer.stride)))

    def _problem(self, src: TensorSpec) -> Problem:
        batch, channels, sizes = split_shape(src.shape, self.layout)
        layer = object.__new__(Convolution)  # Its constructor would copy the weights again.
        vars(layer).update(self.__getstate__())
        shape = joined_shape(batch, self.groups * self.weight.shape[1], self.size, self.layout)
        p = layer._problem(TensorSpec(shape, src.dtype))
        if p.dst.shape != src.shape:
            raise ValueError(
                f"src must have shape {p.dst.shape}, which is the result of an input of shape"
                f" {shape}, not {src.shape}: src is the gradient, and the settings are the layer's"
            )
        plain = Problem(
            batch, channels, sizes, p.axes, p.groups, p.group_in, p.dtype, p.layout, None
        )
        return replace(plain, border=p.border, precision=p.precision, may_transform=True)


_OPERATOR = register(Operator(__name__, Param, conv_transpose._OPERATOR.kernels()))
op, plan = _OPERATOR.entry_points()
