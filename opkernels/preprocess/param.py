"""This module defines the settings that turn a frame into a network's input."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.dtypes import FLOATS, INT8, UINT8, DType
from opkernels._core.entries import warn_caller
from opkernels._core.param import BaseParam, flag, one_of
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.conv.quant import checked as checked_quantisation
from opkernels._kernels.pixels import conversion, formats, frame, video
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import FORMATS
from opkernels._kernels.resample import view
from opkernels._kernels.resample.problem import Problem, checked_filter, checked_size
from opkernels._runtime.interop import dtype_of
from opkernels.preprocess._boxes import Fitting

Levels = float | Sequence[float]
ORDERS = ("RGB", "BGR", "RGBA", "BGRA", "GRAY")


class Param(BaseParam):
    """A Param holds the immutable settings of preprocessing.

    The frame is decoded, rotated, fitted and resized, and the result is
    `(pixel * scale - mean) / std`.

    size: (height, width) of the result.
    source: the frame's format, such as "BGR", "NV12" or "yuv420p10le". A pixel spans 0 to 255, or
        0 to 65535 from uint16; a float is taken as it is. A PyAV frame needs no `source`, and then
        spans 0 to 255 at any depth.
    matrix, range, chroma, siting: as in `cvt_color`. OpenCV's formats, such as "NV12", default to
        chroma="nearest". FFmpeg's other names, and PyAV frames, default to "linear".
    rotate, mirror: a clockwise rotation by a multiple of 90 degrees, and then a flip sideways.
    order: the result's channels: "RGB", "BGR", "RGBA", "BGRA" or "GRAY".
    fit: "stretch"; "letterbox", which pads with `fill`; or "crop", a centre crop whose sides are
        scaled by `crop_fraction`. "resize_crop" is the evaluation pipeline of torchvision and timm:
        it resizes the shorter side to `floor(size / crop_fraction)`, and cuts whole pixels from the
        centre. "stretch_crop" and "letterbox_crop" stretch or letterbox to that size instead.
    crop_rounding: how those three halve an odd margin: "half_even", or "floor" as in Transformers.
    align: where "letterbox" puts the frame: "center" or "top_left".
    method, antialias: as in `resize`.
    fill, scale, mean, std: one value, or one for each channel in `order`. `fill` is a pixel
        value, and is normalised like any other.
    layout: "NCHW" or "NHWC".
    dtype: "float32", "float16", "bfloat16", "uint8" or "int8". Integers are rounded, and saturate.
    quant: a quantised model's (scale, zero point), as in `graph.quantisation`. The result is then
        divided by that scale, and the zero point is added. `dtype` must be "uint8" or "int8".

    >>> Param((224, 224), source="nv12", scale=1 / 255, mean=(0.485, 0.456, 0.406)).source
    'NV12'
    """

    size: tuple[int, int]
    source: str
    order: str
    fit: str
    crop_fraction: float
    crop_rounding: str
    align: str
    fill: tuple[float, ...]
    method: str
    antialias: bool
    scale: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str
    dtype: str
    matrix: str | None
    range: str | None
    chroma: str | None
    siting: str | None
    rotate: int
    mirror: bool
    quant: tuple[float, int] | None = None
    _of_frame: bool = False  # This is set in the copy that reads a PyAV frame.

    def __init__(
        self,
        size: Sequence[int],
        *,
        source: str = "RGB",
        order: str = "RGB",
        fit: str = "stretch",
        crop_fraction: float = 1.0,
        crop_rounding: str = "half_even",
        align: str = "center",
        fill: Levels = 0,
        method: str = "linear",
        antialias: bool = False,
        scale: Levels = 1.0,
        mean: Levels = 0.0,
        std: Levels = 1.0,
        layout: str = "NCHW",
        dtype: Any = "float32",
        matrix: str | None = None,
        range: str | None = None,
        chroma: str | None = None,
        siting: str | None = None,
        rotate: int = 0,
        mirror: bool = False,
        quant: tuple[float, int] | None = None,
    ) -> None:
        src = formats.named("source", source)
        if isinstance(rotate, bool) or not isinstance(rotate, numbers.Real) or float(rotate) % 90:
            raise ValueError(f"rotate must be a multiple of 90 degrees, not {rotate!r}")
        dst = FORMATS[one_of("order", order.upper() if isinstance(order, str) else order, ORDERS)]
        _check_fit(fit, crop_fraction, crop_rounding, align)
        given = {"fill": fill, "scale": scale, "mean": mean, "std": std}
        levels = {name: _levels(name, value, dst.channels) for name, value in given.items()}
        with np.errstate(all="ignore"):
            ratios = np.divide([levels["scale"], levels["mean"]], levels["std"]).astype(np.float32)
        if not np.isfinite(ratios).all():
            raise ValueError(
                f"std must not be 0, or so small that float32 overflows; it is {std!r}"
            )
        self._freeze(
            size=checked_size(size),
            source=src.name,
            order=dst.name,
            fit=fit,
            crop_fraction=float(crop_fraction),
            crop_rounding=crop_rounding,
            align=align,
            **checked_filter(method, antialias)._asdict(),
            **levels,
            layout=one_of("layout", layout, ("NCHW", "NHWC")),
            dtype=one_of("dtype", dtype_of(dtype).name, (*FLOATS, UINT8, INT8)),
            **conversion.known_options(matrix, range, chroma, siting),
            rotate=int(float(rotate)) % 360,
            mirror=flag("mirror", mirror),
            quant=None if quant is None else checked_quantisation("quant", quant),
        )
        if self.quant and self.dtype in FLOATS:
            raise ValueError(f'quant needs dtype="uint8" or "int8", not {self.dtype!r}')
        limits = dtypes.of(self.dtype).limits
        if self.quant and not limits.min <= self.quant[1] <= limits.max:
            raise ValueError(f"quant's zero point must fit {self.dtype}, not be {self.quant[1]}")
        if src.name != "RGB":  # That is the default, so the options may be meant for a PyAV frame.
            self._conversion(src.dtypes[0])
        if src.bits > 8 and self.dtype == UINT8 and set(self.scale + self.std) == {1} and not quant:
            warn_caller(f"{src.name} spans 0 to 65535, which saturates uint8: give scale=1 / 257")

    def _fitting(self) -> Fitting:
        orientation = view.Orientation.of(self.rotate, self.mirror)
        return Fitting(
            (self.size[1], self.size[0]) if orientation.transposed else self.size,
            view.Fit(self.fit, self.crop_fraction, self.crop_rounding, self.align),
            view.Filter(self.method, self.antialias),
            orientation,
        )

    def _conversion(self, dtype: DType) -> Conversion:
        src, dst = FORMATS[self.source], FORMATS[self.order]
        if dtype not in src.dtypes:
            raise TypeError(
                f"src in {src.name} must have dtype {dtypes.listed(src.dtypes)}, not {dtype}"
            )
        options = conversion.checked_options(
            src, dst, self.matrix, self.range, self.chroma, self.siting
        )
        like_opencv = src.name.isupper() and not self._of_frame
        return conversion.between(src, dst, dtype, dtype, like_opencv=like_opencv, **options)

    def _for_frame(self, av_frame: Any) -> tuple[Array, "Param"]:
        """Return a PyAV frame's planes, and the Param that reads them."""
        named = None if self.source == "RGB" else self.source
        planes, tags = video.unwrap(av_frame, named, self.matrix, self.range)

        def derived() -> Param:
            # The caller does not know the frame's depth, so a pixel spans 0 to 255 at any depth.
            unit = 257 if named is None and tags.format.dtypes[0].itemsize == 2 else 1
            return self._replace(
                source=tags.format.name, matrix=tags.matrix, range=tags.range, _of_frame=True,
                scale=tuple(x / unit for x in self.scale), fill=tuple(x * unit for x in self.fill),
            )  # fmt: skip

        return planes, self._pack(tags, derived)

    def _problem(self, *sources: TensorSpec) -> Problem:
        c, fitting = self._conversion(sources[0].dtype), self._fitting()
        source, operands = frame.parse(c.src, tuple(each.shape for each in sources), c.dtype)
        sizes = dict(zip("NCHW", (source.images, len(c.dst.channels), *self.size), strict=True))
        step, zero = self.quant or (1, 0)
        return Problem(
            source=source,
            operands=operands,
            depth=1,
            conversion=c,
            filter=fitting.filter,
            view=fitting.whole(source.height, source.width),
            orientation=fitting.orientation,
            size=fitting.size,
            result=TensorSpec(tuple(sizes[axis] for axis in self.layout), dtypes.of(self.dtype)),
            channels_first=self.layout == "NCHW",
            gains=tuple(
                scale / std / step for scale, std in zip(self.scale, self.std, strict=True)
            ),
            offsets=tuple(
                zero - mean / std / step for mean, std in zip(self.mean, self.std, strict=True)
            ),
            fills=self.fill,
        )


def _check_fit(fit: str, fraction: float, rounding: str, align: str) -> None:
    if not isinstance(fraction, numbers.Real) or not 1e-6 <= float(fraction) <= 1:
        raise ValueError(f"crop_fraction must be above 0 and at most 1, not {fraction!r}")
    if one_of("fit", fit, view.FITS) not in view.CROPS and fraction != 1:
        raise ValueError(f'crop_fraction needs fit="crop" or another fit that crops, not {fit!r}')
    if one_of("crop_rounding", rounding, ("half_even", "floor")) == "floor" and "_crop" not in fit:
        raise ValueError(f'crop_rounding needs a fit such as "resize_crop", not {fit!r}')
    if one_of("align", align, ("center", "top_left")) != "center" and fit != "letterbox":
        raise ValueError(f'align needs fit="letterbox", not {fit!r}')


def _levels(name: str, value: Any, channels: str) -> tuple[float, ...]:
    wanted = f"{name} must be a finite number, or {len(channels)} of them; not {value!r}"
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(wanted) from None
    if array.dtype.kind not in "fiu":
        raise TypeError(wanted)
    finite = np.abs(array.astype(float)) <= np.finfo(np.float32).max
    if array.shape not in ((), (1,), (len(channels),)) or not finite.all():
        raise ValueError(wanted)
    return tuple(np.broadcast_to(array.astype(float), len(channels)).tolist())
