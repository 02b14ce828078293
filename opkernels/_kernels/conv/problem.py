"""A convolution with its sizes settled."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.device import TensorSpec
from opkernels._core.integers import ceil_div
from opkernels._core.maps import Maps

ACTIVATIONS = (None, "relu", "relu6", "leaky_relu")  # kernels know them by their place here


class Axis(NamedTuple):
    """The height or the width."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        """How many pixels one window spans."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def out(self) -> int:
        return (self.padded - self.reach) // self.stride + 1

    def with_padding(self, padding: Any) -> "Axis":
        """A pair, or "same"."""
        if padding == "same":
            last = (ceil_div(self.size, self.stride) - 1) * self.stride
            total = max(last + self.reach - self.size, 0)
            padding = total // 2, total - total // 2
        return self._replace(before=padding[0], after=padding[1])

    @classmethod
    def transposed(cls, out: int, taps: int, stride: int, dilation: int, padding: Any) -> "Axis":
        """The smallest that has `out` outputs."""
        axis = cls(0, taps, stride, dilation, *padding)
        return axis._replace(size=(out - 1) * stride + axis.reach - axis.padded)

    def reads(self, outputs: int) -> np.ndarray:
        """The pixel that each tap of each output reads."""
        starts = np.arange(outputs) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.taps) * self.dilation)

    def readers(self, outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pixel and each tap, last first: whether an output reads it so, that output, and
        the tap."""
        taps = np.arange(self.taps)[::-1]
        places = np.subtract.outer(np.arange(self.size) + self.before, taps * self.dilation)
        output, rest = np.divmod(places, self.stride)
        return (rest == 0) & (output >= 0) & (output < outputs), output, taps


@dataclass(frozen=True)
class Problem(kernel.Problem):
    batch: int
    y: Axis
    x: Axis
    groups: int
    group_in: int  # channels
    group_out: int
    dtype: np.dtype
    layout: str
    activation: str | None
    precision: str
    gap: int = 0

    @property
    def takes_gap(self) -> bool:
        """A residual then has the gaps too."""
        return self.channels_last

    @property
    def channels_out(self) -> int:
        """Of the result, with the gap."""
        return self.groups * self.group_out + self.gap

    @property
    def is_row(self) -> bool:
        """Whether it is one vector times a matrix, as a dense layer is at batch 1."""
        return self.batch * self.groups * self.y.padded * self.x.padded == 1

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def quantised(self) -> bool:
        return self.dtype == np.uint8

    @property
    def dense(self) -> bool:
        """Whether it has neither stride nor dilation."""
        return all(a.stride == 1 and a.reach == a.taps for a in (self.y, self.x))

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.taps * self.group_in

    @property
    def few_products(self) -> bool:
        """Whether a tiny image has so few products that all of them may be small by chance.

        A transform's error follows every weight and input of its tile, and would break the bound.
        """
        products = self.group_in * math.prod(min(a.size, a.taps) for a in (self.y, self.x))
        return products < 16 and self.y.size * self.x.size < 64

    @property
    def pixels(self) -> int:
        """Of the result, over the whole batch."""
        return self.batch * self.y.out * self.x.out

    @property
    def sources(self) -> tuple[TensorSpec]:
        return (self._operand(self.groups * self.group_in, self.y.size, self.x.size),)

    @property
    def dst(self) -> TensorSpec:
        return self._operand(self.groups * self.group_out, self.y.out, self.x.out)

    @property
    def extras(self) -> dict[str, TensorSpec]:
        return {} if self.quantised else {"residual": self.dst}

    def flattened(self) -> "Problem":
        """A plain 1×1 convolution as one long row, which in NHWC runs on through the batch."""
        if self.taps > 1 or any(a.stride > 1 or a.padded > a.size for a in (self.y, self.x)):
            return self
        if self.channels_last:
            return replace(self, batch=1, y=Axis(1), x=Axis(self.pixels))
        return replace(self, y=Axis(1), x=Axis(self.y.out * self.x.out))

    def _operand(self, channels: int, height: int, width: int) -> TensorSpec:
        return TensorSpec(Maps(self.batch, channels, height, width).shape(self.layout), self.dtype)

    def geometry(self) -> np.ndarray:
        """The bytes of `struct Conv` in kernels_cuda/conv/conv.cuh and kernels_cl/conv/conv.clh."""
        axes = [(a.size, a.taps, a.stride, a.dilation, a.before, a.out) for a in (self.y, self.x)]
        counts = (self.batch, self.groups, self.group_in, self.group_out, self.channels_out)
        flags = (self.channels_last, ACTIVATIONS.index(self.activation))
        return np.array([*axes[0], *axes[1], *counts, *flags], np.int32)
