"""A convolution with its sizes settled."""

import math
from dataclasses import dataclass, replace

from opkernels._core import kernel
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis
from opkernels._core.maps import Maps
from opkernels._core.tensor import Quantisation, Shape, TensorSpec


@dataclass(frozen=True)
class Problem(kernel.Problem):
    batch: int
    y: Axis
    x: Axis
    groups: int
    group_in: int  # channels
    group_out: int
    dtype: DType
    layout: str
    activation: Activation
    precision: str
    src_quantisation: Quantisation | None = None
    dst_quantisation: Quantisation | None = None
    pixel_stride: int | None = None

    @property
    def takes_pixel_stride(self) -> bool:
        """A residual then has that stride too."""
        return self.channels_last

    @property
    def channels_out(self) -> int:
        """Return the channels of the array that the result lies in."""
        return self.pixel_stride or self.groups * self.group_out

    @property
    def is_row(self) -> bool:
        """Whether it is one vector times a matrix, as a dense layer is at batch 1."""
        return self.batch * self.groups * self.y.padded * self.x.padded == 1

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def quantised(self) -> bool:
        return self.src_quantisation is not None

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
        shape = self._shape(self.groups * self.group_in, self.y.size, self.x.size)
        return (TensorSpec(shape, self.dtype, self.src_quantisation),)

    @property
    def dst(self) -> TensorSpec:
        shape = self._shape(self.groups * self.group_out, self.y.out, self.x.out)
        return TensorSpec(shape, self.dtype, self.dst_quantisation)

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

    def _shape(self, channels: int, height: int, width: int) -> Shape:
        return Maps(self.batch, channels, height, width).shape(self.layout)
