"""This module defines the Param and the Problem of a transposed convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkernels._core import activations, kernel
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis, Pair, explicit_padding
from opkernels._core.integers import pair, whole
from opkernels._core.maps import LAYOUTS, Maps
from opkernels._core.param import MapsParam, one_of
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.param import floats, slopes


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """`y` and `x` describe the forward convolution, from the result back to the source `maps`."""

    maps: Maps
    y: Axis
    x: Axis
    groups: int
    group_out: int
    dtype: DType
    layout: str
    activation: Activation
    pixel_stride: int | None = None

    @property
    def takes_pixel_stride(self) -> bool:
        return self.layout == "NHWC"

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (TensorSpec(self.maps.shape(self.layout), self.dtype),)

    @property
    def dst(self) -> TensorSpec:
        maps = Maps(self.maps.batch, self.groups * self.group_out, self.y.size, self.x.size)
        return TensorSpec(maps.shape(self.layout), self.dtype)


class Param(MapsParam):
    """This immutable Param follows PyTorch's `conv_transpose2d` and ONNX's ConvTranspose.

    weight: (in, out / groups, kh, kw). It is copied.
    padding: the pixels cropped from the result: an int, (h, w) or ((top, bottom), (left, right)).
    output_padding: the pixels added at the bottom and the right of the result.
    bias, stride, dilation, groups, activation, slope, layout: as in `conv2d`.

    >>> Param(np.ones((4, 8, 2, 2)), stride=2).stride
    (2, 2)
    """

    weight: np.ndarray
    bias: np.ndarray | None
    stride: Pair
    padding: tuple[Pair, Pair]
    output_padding: Pair
    dilation: Pair
    groups: int
    activation: Activation
    slope: np.ndarray | None
    layout: str

    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Activation = None,
        slope: Array = None,
        layout: str = "NCHW",
    ) -> None:
        weight, groups = floats("weight", weight), whole("groups", groups, 1)
        if weight.ndim != 4 or weight.size == 0:
            raise ValueError(
                f"weight must have shape (in, out / groups, kh, kw) with no 0, not {weight.shape}"
            )
        if len(weight) % groups:
            raise ValueError(
                f"groups must divide the {len(weight)} input channels, not be {groups}"
            )
        bias, channels = None if bias is None else floats("bias", bias), groups * weight.shape[1]
        if bias is not None and bias.shape != (channels,):
            raise ValueError(f"bias must have shape ({channels},), not {bias.shape}")
        self._freeze(
            weight=weight,
            bias=bias,
            stride=pair("stride", stride, 1),
            padding=explicit_padding(padding),
            output_padding=pair("output_padding", output_padding, 0),
            dilation=pair("dilation", dilation, 1),
            groups=groups,
            activation=activations.checked(activation),
            slope=slopes(slope, activation, channels),
            layout=one_of("layout", layout, LAYOUTS),
        )

    def _problem(self, src: TensorSpec) -> Problem:
        maps = Maps.of(src.shape, self.layout)
        if maps.channels != len(self.weight):
            raise ValueError(
                f"src must have {len(self.weight)} channels to suit weight {self.weight.shape}, but"
                f" shape {src.shape} in layout {self.layout} has {maps.channels}"
            )
        settings = self.weight.shape[2:], self.stride, self.dilation, self.padding
        y, x = (
            axis._replace(size=axis.size + extra)
            for axis, extra in zip(
                map(Axis.transposed, maps[2:], *settings), self.output_padding, strict=True
            )
        )
        if min(y.size, x.size) < 1:
            raise ValueError(f"padding {self.padding} leaves nothing of the result")
        return Problem(
            maps, y, x, self.groups, self.weight.shape[1], src.dtype, self.layout, self.activation
        )
