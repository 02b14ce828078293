"""This module describes a convolution whose shapes and dtype are all known."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from opkernels._core import kernel
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis
from opkernels._core.tensor import Quantisation, Shape, TensorSpec
from opkernels._kernels.conv.prologue import Prologue


class Expansion(NamedTuple):
    """A 1×1 convolution of this many input channels computes the layer's own input."""

    channels: int
    activation: Activation


_ONE_PIXEL = Axis(1)


@dataclass(frozen=True)
class Problem(kernel.Problem):
    batch: int
    y: Axis
    x: Axis
    groups: int
    group_in: int  # input channels in each group
    group_out: int  # output channels in each group
    dtype: DType
    layout: str
    activation: Activation
    precision: str
    src_quantisation: Quantisation | None = None
    dst_quantisation: Quantisation | None = None
    pixel_stride: int | None = None
    # Each output must be as accurate as a direct sum of its own window. See conv_fft/guard.py.
    guarded: bool = False
    source_strides: tuple[int | None, ...] = (None,)
    residual_last: bool = False  # If so, the residual is added after the activation.
    prologue: Prologue | None = None
    # If so, the source is NCHW of this dtype, although the result is NHWC. A float32 source is
    # rounded to the layer's dtype as it is loaded.
    planar_source: DType | None = None
    # A depthwise kernel may take on its neighbours: the layer before it, and a global average pool
    # after it, which gives a second result of this dtype.
    expansion: Expansion | None = None
    means: DType | None = None

    @property
    def takes_pixel_stride(self) -> bool:
        """Return whether the output may have a pixel stride. A residual must share that stride."""
        return self.channels_last

    def takes_source_stride(self, source: int) -> bool:
        return self.reads_channels_last and source == 0 and self.src_channels > 1

    @property
    def reads_channels_last(self) -> bool:
        return self.channels_last and not self.planar_source

    @property
    def src_dtype(self) -> DType:
        return self.planar_source or self.dtype

    @property
    def src_channels(self) -> int:
        return self.expansion.channels if self.expansion else self.groups * self.group_in

    @property
    def src_pixel_stride(self) -> int:
        """Return the channel count of the array that holds the source: its pixel stride in NHWC."""
        return self.source_strides[0] or self.src_channels

    @property
    def out_pixel_stride(self) -> int:
        """Return the channel count of the array that holds the result: its pixel stride in NHWC."""
        return self.pixel_stride or self.groups * self.group_out

    @property
    def is_gemv(self) -> bool:
        """Return whether the problem is a GEMV, as a dense layer is at batch 1."""
        return self.batch * self.groups * self.y.padded * self.x.padded == 1

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def quantised(self) -> bool:
        return self.src_quantisation is not None

    @property
    def dense(self) -> bool:
        """Return whether the convolution has neither stride nor dilation."""
        return all(a.stride == 1 and a.reach == a.taps for a in (self.y, self.x))

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def depth(self) -> int:
        """Return the GEMM's K, the reduction dimension: the number of products in each output."""
        return self.taps * self.group_in

    @property
    def few_products(self) -> bool:
        """Return whether a tiny image has so few products that all may be small by chance.

        The error of Winograd or FFT scales with every weight and input of a tile, so it would then
        exceed the accuracy bound.
        """
        products = self.group_in * math.prod(min(a.size, a.taps) for a in (self.y, self.x))
        return products < 16 and self.y.size * self.x.size < 64

    @property
    def pixels(self) -> int:
        """Return the number of output pixels in the whole batch."""
        return self.batch * self.y.out * self.x.out

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        sizes = self.src_channels, self.y.size, self.x.size
        shape = (self.batch, *sizes) if self.planar_source else self._shape(*sizes)
        operands = self.prologue.operands(self.batch, self.group_in) if self.prologue else ()
        return TensorSpec(shape, self.src_dtype, self.src_quantisation), *operands

    @property
    def dst(self) -> TensorSpec:
        shape = self._shape(self.groups * self.group_out, self.y.out, self.x.out)
        return TensorSpec(shape, self.dtype, self.dst_quantisation)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        if not self.means:
            return (self.dst,)
        return self.dst, TensorSpec(self._shape(self.groups * self.group_out, 1, 1), self.means)

    @property
    def extras(self) -> dict[str, TensorSpec]:
        return {} if self.quantised else {"residual": self.dst}

    def flattened(self) -> "Problem":
        """Return an unpadded, unstrided 1×1 convolution as one long row of pixels.

        In NHWC the row spans the whole batch, unless a prologue tells the images apart. Any other
        problem is returned unchanged.
        """
        y, x = self.y, self.x
        if y.taps * x.taps * y.stride * x.stride > 1 or y.padded > y.size or x.padded > x.size:
            return self
        batch, length = self.batch, y.size * x.size
        if self.reads_channels_last and not (self.prologue and self.prologue.per_image):
            batch, length = 1, batch * length
        flat = object.__new__(Problem)  # `dataclasses.replace` takes five times as long.
        vars(flat).update(vars(self), batch=batch, y=_ONE_PIXEL, x=Axis(length))
        return flat

    def _shape(self, channels: int, height: int, width: int) -> Shape:
        if self.channels_last:
            return self.batch, height, width, channels
        return self.batch, channels, height, width
