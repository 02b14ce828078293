"""This module defines the `Param` that all the convolution algorithms share."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from opkernels._core import activations, dtypes
from opkernels._core.activations import Activation
from opkernels._core.device import Device
from opkernels._core.dtypes import ALL_FLOATS, INT8, UINT8, DType
from opkernels._core.geometry import BORDERS, Axis, Pair, checked_padding
from opkernels._core.integers import per_axis, whole
from opkernels._core.maps import LAYOUTS_BY_RANK, split_shape
from opkernels._core.param import BorrowedWeights, MapsParam, one_of
from opkernels._core.quantised import FLIP_SIGN
from opkernels._core.tensor import Array, Shape, TensorSpec
from opkernels._kernels.conv import quant as quants
from opkernels._kernels.conv.layout import Layout
from opkernels._kernels.conv.problem import ONE_PIXEL, Expansion, Problem
from opkernels._kernels.conv.quant import Quant, Requantisation
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import to_host

_LARGEST = 2**31 - 1  # This limits each size. Products of sizes are 64-bit in every kernel.


class Param(MapsParam):
    """A Param holds the weights and settings of a 1-D, 2-D or 3-D convolution. It is immutable.

    The operation is a cross-correlation, as in PyTorch and ONNX.

    weight: (out, in / groups, kh, kw), whatever the layout, or with one size or three in place of
        (kh, kw). It is copied.
    bias: one value for each output channel.
    stride, dilation: an int, or one for each axis.
    padding: an int; an int or (before, after) for each axis; "valid"; or "same". With "same" the
        result has ceil(size / stride) pixels, and an odd pixel of padding goes last.
    padding_mode: what pads a b c. "zeros" gives 0 0 a b c, "reflect" c b a b c, "symmetric"
        b a a b c, "replicate" a a a b c, and "circular" b c a b c.
    activation: None, "leaky_relu", or any function of one value that `elementwise` takes, such as
        "relu", "silu", "gelu" or ("clip", 0, 1). It follows the bias and the residual.
    slope: for "leaky_relu", one value or one for each output channel.
    layout: of the source and the result. The default is "NCW", "NCHW" or "NCDHW". Channels-last
        is faster: "NWC", "NHWC" or "NDHWC".
    precision: "exact", or "fast" to let float32 use TF32, or about 15 bits on AMX.
    quant: a `Quant`, for a source of uint8 or int8. The weights are then uint8 or int8, and the
        bias int32.

    >>> Param(np.ones((8, 3, 3, 3)), stride=2, padding="same", activation="relu").stride
    (2, 2)
    """

    weight: np.ndarray
    bias: np.ndarray | None
    stride: tuple[int, ...]
    padding: tuple[Pair, ...] | str
    padding_mode: str = "zeros"
    dilation: tuple[int, ...]
    groups: int
    activation: Activation
    slope: np.ndarray | None
    layout: str
    precision: str
    quant: Quant | None = None
    # Only networks and the checker set these. See `Problem`.
    residual_last, prologue, means = False, None, None
    planar_source: DType | None = None  # the layer's own dtype, if its source is NCHW
    expansion: "Param | None" = None
    requantisation: Requantisation | None = None  # in place of what `quant` implies

    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | str | Sequence[int] | Sequence[Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Activation = None,
        slope: Array = None,
        layout: str | None = "NCHW",
        precision: str = "exact",
        quant: Quant | None = None,
        padding_mode: str = "zeros",
    ) -> None:
        if quant is not None and not isinstance(quant, Quant):
            raise TypeError(f"quant must be made by conv2d.Quant, not be {quant!r:.60}")
        weight = _bytes(weight) if quant else floats("weight", weight)
        rank, channels = rank_of(weight, "out, in / groups"), len(weight)
        groups = whole("groups", groups, 1)
        if channels % groups:
            raise ValueError(f"groups must divide the {channels} output channels, not be {groups}")
        if bias is not None:
            bias = _integer_bias(bias) if quant else floats("bias", bias)
            if bias.shape != (channels,):
                raise ValueError(f"bias must have shape ({channels},), not {bias.shape}")
        self._freeze(
            weight=weight,
            bias=bias,
            stride=per_axis("stride", stride, 1, rank),
            padding=checked_padding(padding, rank),
            padding_mode=one_of("padding_mode", padding_mode, BORDERS),
            dilation=per_axis("dilation", dilation, 1, rank),
            groups=groups,
            activation=activations.checked(activation),
            slope=slopes(slope, activation, channels),
            layout=checked_layout(layout, rank),
            precision=one_of("precision", precision, ("exact", "fast")),
            quant=quant,
        )
        if quant:
            self._epilogue(INT8 if quants.is_signed(quant) else UINT8)

    def _epilogue(self, dtype: DType) -> Requantisation:
        """Check `quant` for tensors of this dtype, and return the uint8 layer's epilogue."""
        if dtype == INT8:
            return self._unsigned()._epilogue(UINT8)
        if (found := self.requantisation or vars(self).get("_requantisation")) is None:
            assert self.quant
            quants.check(quants.as_unsigned(self.quant, UINT8), self.weight, self.bias)
            found = quants.requantisation(self.quant, self.activation, self.slope)
        return vars(self).setdefault("_requantisation", found)

    def _has_short_sums(self) -> bool:
        assert self.quant
        find = functools.partial(quants.greatest_gain, self.quant, self.weight)
        return 255 * self._pack("greatest gain", find) < 2**25

    def _unsigned(self) -> "Param":
        """Return the layer that `signed.py` runs in place of this one for int8."""

        def make() -> Param:
            assert self.quant
            twin = self._replace(quant=quants.as_unsigned(self.quant, INT8))
            return twin._replace(requantisation=twin._epilogue(UINT8).then(FLIP_SIGN))

        return self._pack("unsigned", make)

    def _keeps_images_apart(self, rank: int) -> bool:
        return True

    def _problem(self, src: TensorSpec) -> Problem:
        expansion = None
        if self.expansion:
            expansion = Expansion(self.expansion.weight.shape[1], self.expansion.activation)
            src = self.expansion._problem(src).dst
        shape, dtype, quant = src.shape, src.dtype, self.quant
        if quant and dtype not in (UINT8, INT8):
            raise TypeError(
                f"src must have dtype uint8 or int8, since param has quant, not {dtype}"
            )
        if not quant and dtype not in ALL_FLOATS:
            hint = "; that needs a Param with quant" if dtype in (UINT8, INT8) else ""
            raise TypeError(f"src must have dtype {' or '.join(ALL_FLOATS)}, not {dtype}{hint}")
        batch, channels, sizes = split_shape(shape, "NCHW" if self.planar_source else self.layout)
        channels_out, group_in = self.weight.shape[:2]
        if channels != group_in * self.groups:
            raise ValueError(
                f"src must have {group_in * self.groups} channels to suit weight"
                f" {self.weight.shape} with groups={self.groups}, but shape {shape}"
                f" in layout {self.layout} has {channels}"
            )
        axes = list(map(self._axis, range(len(sizes)), sizes))
        padded = [axis.padded for axis in axes]
        if min([axis.out for axis in axes]) < 1:
            raise ValueError(
                f"the input's size is {'×'.join(map(str, padded))} with its padding, and must be at"
                f" least the kernel's with its dilation, {'×'.join(str(a.reach) for a in axes)}"
            )
        z, y, x = (ONE_PIXEL, ONE_PIXEL, *axes)[-3:]
        check_sizes(batch * z.out, *padded, *self.stride, *self.dilation)
        return Problem(
            batch, y, x, self.groups, group_in, channels_out // self.groups,
            self.planar_source or dtype, self.layout,
            None if quant and self.activation not in ("relu", "relu6") else self.activation,
            self.precision, src_zero=quant.src[1] + 128 * (dtype == INT8) if quant else 0,
            requantisation=self._epilogue(dtype) if quant else None,
            short_sums=bool(quant) and (y.taps, x.taps) == (3, 3) and self._has_short_sums(),
            residual_last=self.residual_last, prologue=self.prologue, expansion=expansion,
            means=self.means, planar_source=self.planar_source and dtype,
            z=z, border="zeros" if padded == list(sizes) else self.padding_mode,
        )  # fmt: skip

    def _constant(self, device: Device, name: str, layout: Layout, p: Problem) -> Array:
        """Pack the "weight" or the "bias" for a device. Call this within `_pack`."""
        if name == "weight":
            return device.constant(
                layout.pack(self._rounded_weight(p).reshape(len(self.weight), -1))
            )
        with np.errstate(over="ignore"):
            return device.constant(layout.pack(np.reshape(getattr(self, name), (-1, 1))))

    def _rounded_weight(self, p: Problem) -> np.ndarray:
        if self.quant:
            weight = quants.centred(self.quant, self.weight)
        else:
            with np.errstate(over="ignore"):
                weight = self.weight.astype(p.dtype, copy=False)
        return weight.swapaxes(1, 2) if p.folded else weight

    def _result_shape(self, shapes: Sequence[Shape]) -> Shape | None:
        if self.layout != "NCHW":
            return None
        (batch, channels, height, width), (outs, ins, _, _) = shapes[0], self.weight.shape
        rows, columns = self._axis(0, height).out, self._axis(1, width).out
        fits = min(height, width, rows, columns) > 0 and max(shapes[0]) < _LARGEST // 2
        return (batch, outs, rows, columns) if fits and channels == ins * self.groups else None

    def _axis(self, index: int, size: int) -> Axis:
        window = self.weight.shape[2 + index], self.stride[index], self.dilation[index]
        if isinstance(self.padding, str):
            return Axis(size, *window).with_padding(self.padding)
        return Axis(size, *window, *self.padding[index])


class GuardedParam(Param):
    """With this Param, a filter (one input channel in each group) is as accurate as a direct sum.

    Functions that carry another library's name use it, since their callers expect that.
    """

    def _problem(self, src: TensorSpec) -> Problem:
        problem = super()._problem(src)
        return dataclasses.replace(problem, guarded=problem.group_in == 1)


class WholeParam(Param):
    """With this Param, whole numbers give exact sums, while those of their magnitudes fit."""

    def _problem(self, src: TensorSpec) -> Problem:
        return dataclasses.replace(super()._problem(src), guarded=True)


def rank_of(weight: np.ndarray, channels: str) -> int:
    """Return the number of spatial axes. `channels` names the weights' first two axes."""
    if weight.ndim - 2 not in LAYOUTS_BY_RANK or weight.size == 0:
        raise ValueError(
            f"weight must have shape ({channels}, kh, kw), or one size or three in place of kh and"
            f" kw, with no 0, not {weight.shape}"
        )
    return weight.ndim - 2


def check_sizes(*sizes: int) -> None:
    if (size := max(sizes)) > _LARGEST:
        raise ValueError(
            f"batch, padded size, stride and dilation must be at most {_LARGEST}, not {size}"
        )


def checked_layout(layout: str | None, rank: int) -> str:
    """Return the layout. The default, "NCHW", stands for channels-first in every rank."""
    choices = LAYOUTS_BY_RANK[rank]
    name = "layout" if rank == 2 else f"for {rank}-D weights, layout"
    return choices[0] if layout in (None, "NCHW") else one_of(name, layout, choices)


def _on_host(name: str, value: Array, kind: str) -> np.ndarray:
    if isinstance(value := interop.detached(value, name), np.ndarray):
        discovery.home(value, name)  # This refuses a masked array by name.
    try:
        plain = isinstance(value, Sequence | int | float | np.number)
        return np.asarray(value) if plain else to_host(value)
    except (TypeError, ValueError):
        given = f"of {value.dtype}" if hasattr(value, "dtype") else f"{value!r:.60}"
        raise TypeError(f"{name} must be an array of {kind} that NumPy has, not {given}") from None


def floats(name: str, value: Array) -> np.ndarray:
    """Return a host copy as floats. Integers wider than a byte, as in a Sobel filter, convert."""
    if isinstance(value, BorrowedWeights):
        return value.array
    array = _on_host(name, value, "floats")
    given = dtypes.of(array.dtype)
    if given.kind not in "fiu" or array.itemsize == 1:
        hint = "; that needs quant" if name == "weight" and array.dtype.kind in "iu" else ""
        raise TypeError(f"{name} must be an array of floats, not of {array.dtype}{hint}")
    dtype = array.dtype if given in ALL_FLOATS else np.float64
    return np.array(array, dtype, order="C")


def _bytes(weight: Array) -> np.ndarray:
    array = _on_host("weight", weight, "bytes")
    if array.dtype not in (np.uint8, np.int8):
        raise TypeError(f"with quant, weight must have dtype uint8 or int8, not {array.dtype}")
    return np.array(array, order="C")


def _integer_bias(bias: Array) -> np.ndarray:
    array = _on_host("bias", bias, "integers")
    if array.dtype.kind not in "iu":
        raise TypeError(f"with quant, bias must have dtype int32, not {array.dtype}")
    if (outside := array[array != array.astype(np.int32)]).size:
        raise ValueError(f"with quant, bias must fit int32, not hold {outside[0]}")
    return array.astype(np.int32)


def slopes(slope: Array, activation: Activation, channels: int) -> np.ndarray | None:
    """Return the slope of each channel, or None for an activation that has none."""
    if activation != "leaky_relu":
        if slope is not None:
            raise ValueError(f'slope needs activation="leaky_relu", not {activation!r}')
        return None
    if slope is None:
        raise ValueError('activation="leaky_relu" needs a slope, such as slope=0.01')
    values = floats("slope", slope)
    if values.shape not in ((), (1,), (channels,)):
        raise ValueError(f"slope must be one value or have shape ({channels},), not {values.shape}")
    return np.broadcast_to(values, channels).copy()
