"""This module defines the Param and the Problem of a transposed convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkernels._core import activations, kernel
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis, Pair, explicit_padding
from opkernels._core.integers import per_axis, whole
from opkernels._core.maps import is_channels_last, joined_shape, split_shape
from opkernels._core.param import MapsParam
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.conv import live
from opkernels._kernels.conv.param import check_sizes, checked_layout, floats, rank_of, slopes


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """`axes` describe the forward convolution, from the result back to the source's `sizes`."""

    batch: int
    channels: int
    sizes: Shape
    axes: tuple[Axis, ...]
    groups: int
    group_out: int
    dtype: DType
    layout: str
    activation: Activation
    pixel_stride: int | None = None
    # Only a gradient has these.
    border: str = "zeros"
    precision: str = "exact"
    may_transform: bool = False  # If so, Winograd may run it.

    @property
    def channels_last(self) -> bool:
        return is_channels_last(self.layout)

    @property
    def takes_pixel_stride(self) -> bool:
        return self.channels_last and self.border == "zeros"

    @property
    def sources(self) -> tuple[TensorSpec]:
        shape = joined_shape(self.batch, self.channels, self.sizes, self.layout)
        return (TensorSpec(shape, self.dtype),)

    @property
    def dst(self) -> TensorSpec:
        channels, sizes = self.groups * self.group_out, [axis.size for axis in self.axes]
        return TensorSpec(joined_shape(self.batch, channels, sizes, self.layout), self.dtype)

    def padded(self) -> "Problem":
        """Return the problem whose result includes the padding."""
        axes = tuple(a._replace(size=a.padded, before=0, after=0) for a in self.axes)
        return replace(self, axes=axes, border="zeros")


class Param(MapsParam):
    """This immutable Param follows PyTorch's transposed convolutions and ONNX's ConvTranspose.

    weight: (in, out / groups, kh, kw), or with one size or three in place of (kh, kw). It is
        copied.
    padding: the pixels cropped from the result: an int, or an int or (before, after) for each axis.
    output_padding: the pixels added at the end of each axis of the result.
    bias, stride, dilation, groups, activation, slope, layout: as in `conv2d`.

    >>> Param(np.ones((4, 8, 2, 2)), stride=2).stride
    (2, 2)
    """

    weight: np.ndarray
    bias: np.ndarray | None
    stride: Shape
    padding: tuple[Pair, ...]
    output_padding: Shape
    dilation: Shape
    groups: int
    activation: Activation
    slope: np.ndarray | None
    layout: str
    _live: live.Weights | None = None  # If this is set, `weight` and `bias` hold places.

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
        layout: str | None = "NCHW",
    ) -> None:
        weight, groups = floats("weight", weight), whole("groups", groups, 1)
        rank = rank_of(weight, "in, out / groups")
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
            stride=per_axis("stride", stride, 1, rank),
            padding=explicit_padding(padding, rank),
            output_padding=per_axis("output_padding", output_padding, 0, rank),
            dilation=per_axis("dilation", dilation, 1, rank),
            groups=groups,
            activation=activations.checked(activation),
            slope=slopes(slope, activation, channels),
            layout=checked_layout(layout, rank),
        )

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> Problem:
        batch, channels, sizes = split_shape(src.shape, self.layout)
        if channels != len(self.weight):
            raise ValueError(
                f"src must have {len(self.weight)} channels to suit weight {self.weight.shape}, but"
                f" shape {src.shape} in layout {self.layout} has {channels}"
            )
        settings = self.weight.shape[2:], self.stride, self.dilation, self.padding
        axes = tuple(
            axis._replace(size=axis.size + extra)
            for axis, extra in zip(
                map(Axis.transposed, sizes, *settings), self.output_padding, strict=True
            )
        )
        if min(axis.size for axis in axes) < 1:
            raise ValueError(f"padding {self.padding} leaves nothing of the result")
        check_sizes(batch, *(axis.padded for axis in axes), *self.stride, *self.dilation)
        return Problem(
            batch, channels, sizes, axes, self.groups, self.weight.shape[1], src.dtype,
            self.layout, self.activation,
        )  # fmt: skip
