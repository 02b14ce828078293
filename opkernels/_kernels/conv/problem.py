"""This module describes a convolution whose shapes and dtype are all known."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkernels._core import kernel
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._core.geometry import Axis
from opkernels._core.maps import joined_shape
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels.conv.prologue import Prologue
from opkernels._kernels.conv.quant import Requantisation


class Expansion(NamedTuple):
    """A 1×1 convolution of this many input channels computes the layer's own input."""

    channels: int
    activation: Activation


ONE_PIXEL = Axis(1)


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """Every problem has the axes `z`, `y` and `x`. Those that its layout lacks are one pixel long.

    So a signal is an image of one row, which every kernel can run.
    """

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
    src_zero: int = 0  # the zero point of a quantised source, as uint8
    requantisation: Requantisation | None = None  # This includes a quantised layer's activation.
    short_sums: bool = False  # whether a quantised 3×3 layer's sums are all below 2²⁵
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
    z: Axis = ONE_PIXEL
    border: str = "zeros"  # what the padding holds
    folded: Axis | None = None  # the `z` that `as_planes` has folded away
    result_planes: int | None = None  # in the array that holds the result, if that has more

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Return the axes that the layout has."""
        return (self.z, self.y, self.x)[5 - len(self.layout) :]

    @property
    def is_volume(self) -> bool:
        return self.z != ONE_PIXEL or self.result_planes is not None

    @property
    def is_plain(self) -> bool:
        """Return whether the source is a batch of images that are padded with zeros."""
        return self.border == "zeros" and self.z == ONE_PIXEL and self.folded is None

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
        return self.batch * self.groups * self.y.padded * self.x.padded == 1 and self.is_plain

    @property
    def channels_last(self) -> bool:
        return self.layout[-1] == "C"

    @property
    def quantised(self) -> bool:
        return self.requantisation is not None

    @property
    def adds_bytes(self) -> bool:
        """Return whether the layer is quantised and has a residual."""
        return bool(self.requantisation and self.requantisation.residual)

    @property
    def dense(self) -> bool:
        """Return whether the convolution has neither stride nor dilation."""
        return all(a.stride == 1 and a.reach == a.taps for a in self.axes)

    @property
    def has_phases(self) -> bool:
        """Return whether it is dense, or falls into dense phases that a kernel can address."""
        return self.dense or (self.channels_last and all(a.stride == 1 for a in self.axes))

    @property
    def taps(self) -> int:
        return self.z.taps * self.y.taps * self.x.taps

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
        ins = self.group_in // self.folded.taps if self.folded else self.group_in
        products = ins * math.prod(min(-(-a.size // a.dilation), a.taps) for a in (self.y, self.x))
        return products < 16 and self.y.size * self.x.size < 64

    @property
    def pixels(self) -> int:
        """Return the number of output pixels in the whole batch."""
        return self.planes * self.y.out * self.x.out

    @property
    def planes(self) -> int:
        """Return the number of 2-D images in the result. Kernels take these as their batch."""
        return self.batch * self.z.out

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        sizes, layout = [a.size for a in self.axes], "NCHW" if self.planar_source else self.layout
        shape = joined_shape(self.batch, self.src_channels, sizes, layout)
        operands = self.prologue.operands(self.batch, self.group_in) if self.prologue else ()
        return TensorSpec(shape, self.src_dtype), *operands

    @property
    def dst(self) -> TensorSpec:
        return TensorSpec(self._result_shape([a.out for a in self.axes]), self.dtype)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        if not self.means:
            return (self.dst,)
        return self.dst, TensorSpec(self._result_shape([1, 1]), self.means)

    @property
    def extras(self) -> dict[str, TensorSpec]:
        is_refused = self.quantised and not self.adds_bytes
        return {} if is_refused else {"residual": self.dst}

    def flattened(self) -> "Problem":
        """Return an unpadded, unstrided 1×1 convolution as one long row of pixels.

        In NHWC the row spans the whole batch, unless a prologue tells the images apart. Any other
        problem is returned unchanged.
        """
        y, x = self.y, self.x
        if y.taps * x.taps * y.stride * x.stride > 1 or y.padded > y.size or x.padded > x.size:
            return self
        if not self.is_plain:
            return self
        batch, length = self.batch, y.size * x.size
        if self.reads_channels_last and not (self.prologue and self.prologue.per_image):
            batch, length = 1, batch * length
        flat = object.__new__(Problem)  # `dataclasses.replace` takes five times as long.
        vars(flat).update(vars(self), batch=batch, y=ONE_PIXEL, x=Axis(length))
        return flat

    def as_planes(self) -> "Problem":
        """Return a 3-D problem as the 2-D one that a kernel multiplies.

        Each plane of the result is an image, and a group's input channels are repeated for each tap
        along `z`. Only what loads the inputs and stores the results needs to know better.
        """
        z, y = self.z, self.y
        if z == ONE_PIXEL:
            return self
        plain = replace(self, z=ONE_PIXEL, layout="NHWC" if self.channels_last else "NCHW")
        if z == Axis(z.size) and y == Axis(y.size) and z.size * y.size < 2**31:
            return replace(plain, y=Axis(z.size * y.size))
        if z == Axis(z.size) and self.channels_last:
            return replace(plain, batch=self.planes)
        return replace(
            plain, batch=self.planes, group_in=z.taps * self.group_in, folded=z,
            source_strides=(self.src_pixel_stride,),
        )  # fmt: skip

    def _result_shape(self, sizes: list[int]) -> Shape:
        return joined_shape(self.batch, self.groups * self.group_out, sizes, self.layout)
