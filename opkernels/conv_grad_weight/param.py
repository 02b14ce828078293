"""This module defines the Param, the Problem and the kernels' base class of a weight gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import ALL_FLOATS, FLOAT32, FLOAT64, DType
from opkernels._core.geometry import BORDERS, Axis, checked_padding
from opkernels._core.integers import is_sequence, per_axis, whole, wholes
from opkernels._core.maps import LAYOUTS_BY_RANK, split_shape
from opkernels._core.param import BaseParam, BorrowedWeights, one_of
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels.conv.param import Param as Convolution
from opkernels._kernels.conv.param import checked_layout
from opkernels._kernels.conv.problem import Problem as Forward
from opkernels._runtime import interop


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """The result is (out, in, taps...), or with `inputs_last` (out, taps..., in).

    The gradient of a bias is that of a depthwise 1×1 layer whose input is all ones.
    """

    layer: Forward
    result_dtype: DType
    inputs_last: bool = False
    of_bias: bool = False

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return (self.layer.dst,) if self.of_bias else (self.layer.sources[0], self.layer.dst)

    @property
    def dst(self) -> TensorSpec:
        p = self.layer
        taps, ins = [a.taps for a in p.axes], p.group_in
        rest = () if self.of_bias else (*taps, ins) if self.inputs_last else (ins, *taps)
        return TensorSpec((p.groups * p.group_out, *rest), self.result_dtype)

    @property
    def weights(self) -> int:
        return math.prod(self.dst.shape)

    @property
    def has_order_of_sums(self) -> bool:
        """Return whether the result lies as (out, taps, in), as the GPUs' kernels sum it."""
        return self.inputs_last or 1 in (self.layer.taps, self.layer.group_in)

    @property
    def accumulator(self) -> DType:
        return FLOAT64 if self.layer.dtype == FLOAT64 else FLOAT32

    @property
    def is_depthwise(self) -> bool:
        return self.layer.group_in == self.layer.group_out == 1


def over_result(p: Forward) -> Forward:
    """Return a 1×1 layer whose source is the result of `p`, for code that loads sources."""
    z, y, x, folded = (a and Axis(a.out) for a in (p.z, p.y, p.x, p.folded))
    sizes: dict[str, Any] = {"z": z, "y": y, "x": x, "folded": folded}
    return replace(p, **sizes, group_in=p.group_out, border="zeros", source_strides=(None,))


class Gradient(kernel.Kernel):
    """This is the base class of the kernels. `tile` is (pixels, output channels, input channels).

    A kernel cuts the pixels into splits, which depend only on the problem and the kind of device.
    The splits' sums are added in order, so a result repeats bit for bit.
    """

    family = "conv_grad_weight"
    dtypes: tuple[DType, ...] = ALL_FLOATS

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        wide = FLOAT64 in (problem.layer.dtype, problem.result_dtype)
        if wide and not getattr(traits, "has_float64", True):
            return "it needs float64, which the device lacks"
        return super().why_unsupported(problem, traits)


def checked_dtype(dtype: Any) -> DType | None:
    if dtype is not None and (dtype := interop.dtype_of(dtype)) not in ALL_FLOATS:
        raise TypeError(f"dtype must be None or {' or '.join(ALL_FLOATS)}, not {dtype}")
    return dtype


class Param(BaseParam):
    """This immutable Param has the settings of a convolution, as `conv2d.Param` takes them.

    taps: the window's size: an int, or one for each axis. The arrays give the channels, and the
        number of axes.
    dtype: of the result, by default that of the arrays. Sums are float32, or float64 for float64.

    >>> Param((3, 3), stride=2, padding=1, dtype="float32").taps
    (3, 3)
    """

    taps: int | Shape
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    layout: str | None
    precision: str
    padding_mode: str
    dtype: DType | None
    inputs_last = False  # Only `functional` and the checker set this.

    def __init__(
        self,
        taps: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        precision: str = "exact",
        padding_mode: str = "zeros",
        dtype: Any = None,
    ) -> None:
        def sizes(name: str, value: Any) -> int | Shape:
            return wholes(name, value, 1) if is_sequence(value) else whole(name, value, 1)

        if is_sequence(padding):
            padding = tuple(tuple(each) if is_sequence(each) else each for each in padding)
        else:
            checked_padding(padding)
        self._freeze(
            taps=sizes("taps", taps), stride=sizes("stride", stride), padding=padding,
            dilation=sizes("dilation", dilation), groups=whole("groups", groups, 1),
            layout=one_of("layout", layout, (None, *sum(LAYOUTS_BY_RANK.values(), ()))),
            precision=one_of("precision", precision, ("exact", "fast")),
            padding_mode=one_of("padding_mode", padding_mode, BORDERS), dtype=checked_dtype(dtype),
        )  # fmt: skip

    def _problem(self, x: TensorSpec, gradient: TensorSpec) -> Problem:
        layout = layout_of(x, self.layout, "x")
        rank, (_, ins, _) = len(layout) - 2, split_shape(x.shape, layout)
        if len(gradient.shape) != len(x.shape) or gradient.dtype != x.dtype:
            raise (TypeError if gradient.dtype != x.dtype else ValueError)(
                f"x and gradient must have one dtype and as many axes, not be {x.dtype} {x.shape}"
                f" and {gradient.dtype} {gradient.shape}"
            )
        outs, taps = split_shape(gradient.shape, layout)[1], per_axis("taps", self.taps, 1, rank)
        if ins % self.groups:
            raise ValueError(f"groups must divide the {ins} channels of x, not be {self.groups}")
        blank = BorrowedWeights(np.broadcast_to(0.0, (outs, ins // self.groups, *taps)))
        layer = Convolution(
            blank, stride=self.stride, padding=self.padding, dilation=self.dilation, layout=layout,
            groups=self.groups, precision=self.precision, padding_mode=self.padding_mode,
        )._problem(x)  # fmt: skip
        if layer.dst.shape != gradient.shape:
            raise ValueError(
                f"gradient must have shape {layer.dst.shape}, which is the result of x of shape"
                f" {x.shape}, not {gradient.shape}"
            )
        return Problem(layer, self.dtype or x.dtype, self.inputs_last)


def layout_of(maps: TensorSpec, layout: str | None, name: str) -> str:
    if layout is None and len(maps.shape) - 2 not in LAYOUTS_BY_RANK:
        raise ValueError(f"{name} must have three, four or five axes, not shape {maps.shape}")
    return layout or checked_layout(None, len(maps.shape) - 2)
