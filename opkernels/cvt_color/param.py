"""This module defines a colour conversion's settings, and the problem they give for a source."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opkernels._core import dtypes, kernel
from opkernels._core.integers import ceil_div
from opkernels._core.param import BaseParam
from opkernels._core.tensor import Array, TensorSpec
from opkernels._kernels.pixels import cell, conversion, formats, frame, video
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import ANY_DTYPE, FORMATS, Format
from opkernels._kernels.pixels.frame import Frame
from opkernels.cvt_color import modes

DTYPES = ANY_DTYPE


@dataclass(frozen=True)
class Problem(kernel.Problem):
    source: Frame
    target: Frame
    conversion: Conversion
    operands: tuple[TensorSpec, ...]

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec | None:
        return self.target.whole()

    @property
    def dst_planes(self) -> tuple[TensorSpec, ...]:
        return self.target.planes()

    @property
    def border_pixels(self) -> int:
        return self.source.images * 2 * (self.source.height + self.source.width)

    def sizes(self) -> "Sizes":
        source, (height, width) = self.source, cell.size_of(self.conversion)
        cells = ceil_div(source.height, height), ceil_div(source.width, width)
        return Sizes(source.images, source.height, source.width, *cells)


class Sizes(NamedTuple):
    images: int
    height: int
    width: int
    lines: int  # the rows of cells in an image
    cells: int  # in a line


class Param(BaseParam):
    """A Param holds the immutable settings of a colour conversion: a `mode`, or two formats.

    mode: OpenCV's name, in any letter case, with or without "COLOR_"; or its constant.
    source, target: FFmpeg's names of pixel formats. A PyAV frame needs no `source`.
    matrix: "bt601", "bt709", "bt2020", "smpte240m" or "fcc".
    range: "limited" or "full".
    chroma: "nearest", the default with a mode; or "linear", the default with formats, which
        interpolates when decoding and filters when encoding.
    siting: where "linear" takes subsampled chroma to lie: "left", "center" or "top_left". The
        default is "center" for JPEG's formats, and "left" for the others.

    Without these options, a mode means what it does in OpenCV. Anything else is a standard's YCbCr,
    by default BT.601 with limited range for video's formats and full range for the others.

    >>> Param("color_yuv2bgr_yu12", matrix="bt709").mode
    'YUV2BGR_I420'
    >>> Param(source="yuv420p10le", target="rgb48le", matrix="bt2020").target
    'rgb48le'
    """

    mode: str | None
    matrix: str | None
    range: str | None
    source: str | None
    target: str | None
    chroma: str | None
    siting: str | None
    _source_range: str | None = None  # This is set in the copy that takes a PyAV frame to YUV.

    def __init__(
        self,
        mode: str | int | None = None,
        *,
        matrix: str | None = None,
        range: str | None = None,
        source: str | None = None,
        target: str | None = None,
        chroma: str | None = None,
        siting: str | None = None,
    ) -> None:
        if (mode is None) == (target is None) or (mode is not None and source is not None):
            raise TypeError(
                'give either a mode such as "YUV2RGB_NV12", or formats such as source="nv12" and'
                ' target="rgb24"'
            )
        self._freeze(
            mode=None if mode is None else modes.canonical(mode),
            source=None if source is None else formats.named("source", source).name,
            target=None if target is None else formats.named("target", target).name,
            **conversion.known_options(matrix, range, chroma, siting),
        )
        if target is not None and FORMATS[str(self.target)].mosaic:
            raise ValueError(f"target cannot be {self.target}: a Bayer mosaic can only be read")
        if mode is not None or source is not None:
            self._conversion(None)

    def _formats(self) -> tuple[Format, Format]:
        if self.mode:
            return modes.MODES[self.mode]
        if self.source is None:
            raise TypeError(f"Param(target={self.target!r}) needs a PyAV frame, or else source=")
        return FORMATS[self.source], FORMATS[str(self.target)]

    def _conversion(self, dtype: Any) -> Conversion:
        """Return the conversion of a source of `dtype`, or with None, of the usual dtype."""
        src, dst = self._formats()
        if src.mosaic and dst.model == "YUV":
            raise ValueError(f"{src.name} converts to RGB or gray, not to {dst.name}")
        allowed = [d for d in src.dtypes if (d in dst.dtypes if self.mode else d.kind == "u")]
        if (dtype := dtype or allowed[0]) not in allowed:
            raise TypeError(
                f"src must have dtype {dtypes.listed(allowed)} for {self.mode or src.name},"
                f" not {dtype}"
            )
        options = conversion.checked_options(
            src, dst, self.matrix, self.range, self.chroma, self.siting
        )
        result = dtype if self.mode else dst.dtypes[0]
        c = conversion.between(src, dst, dtype, result, like_opencv=bool(self.mode), **options)
        return c._replace(source_range=self._source_range)

    def _for_frame(self, av_frame: Any) -> tuple[Array, "Param"]:
        """Return a PyAV frame's planes, and the Param that reads them."""
        if self.mode:
            raise TypeError(
                'a PyAV frame names its own format: use a Param such as Param(target="rgb24")'
            )
        to_yuv = FORMATS[str(self.target)].model == "YUV"  # The options then describe the target.
        # YUV to YUV uses no matrix, so naming one lets a frame with an unsupported matrix through.
        matrix, range = ("bt601", None) if to_yuv else (self.matrix, self.range)
        planes, tags = video.unwrap(av_frame, self.source, matrix, range)
        own = (
            {"_source_range": tags.range}
            if to_yuv
            else {"matrix": tags.matrix, "range": tags.range}
        )
        fields = {"source": tags.format.name, **own}
        return planes, self._pack(tags, lambda: self._replace(**fields))

    def _problem(self, *sources: TensorSpec) -> Problem:
        c = self._conversion(sources[0].dtype)
        source, operands = frame.parse(c.src, tuple(each.shape for each in sources), c.dtype)
        target = source._replace(format=c.dst, dtype=c.result)
        if not (target.whole() or target.planes()):
            raise ValueError(f"src must have an even width for {c.dst.name}, not {source.width}")
        return Problem(source, target, c, operands)
