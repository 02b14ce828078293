"""This module reads PyAV's video frames in place. It never imports PyAV itself."""

import sys
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.entries import warn_caller
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.formats import Format
from opkernels._kernels.pixels.frame import Frame

# The keys are the code points of ITU-T H.273, which FFmpeg uses. 0 is RGB, and 2 is unspecified.
_MATRICES = {
    0: "bt601", 1: "bt709", 2: "bt601", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m",
    9: "bt2020",
}  # fmt: skip
_HDR_CURVES = {16: "PQ", 18: "HLG"}
_FULL_RANGE = 2


class Tags(NamedTuple):
    """These are what a frame says about its own samples."""

    format: Format
    matrix: str | None
    range: str | None


def is_frame(src: Any) -> bool:
    av = sys.modules.get("av")
    return av is not None and isinstance(src, av.VideoFrame)


def unwrap(
    frame: Any, source: str | None, matrix: str | None, range: str | None
) -> tuple[Array, Tags]:
    """Return views of a frame's planes, and its tags. A `matrix` or `range` overrides its own."""
    if (fmt := formats.find(frame.format.name)) is None:
        raise ValueError(
            f"a frame in {frame.format.name} cannot be read: convert it first, as in"
            " frame.reformat(format='yuv420p')"
        )
    if source and _layout(formats.FORMATS[source]) != _layout(fmt):
        raise ValueError(f"source is {source}, but the frame is in {frame.format.name}")
    if curve := _HDR_CURVES.get(frame.color_trc):
        warn_caller(
            f"the frame is tagged {curve}, but no transfer curve is applied, so the result is"
            f" still in {curve} and will look flat on an ordinary display"
        )
    if fmt.model == "YUV":
        if not (matrix := matrix or _MATRICES.get(frame.colorspace)):
            raise ValueError(
                f"the frame's matrix, number {frame.colorspace} in H.273, is not supported;"
                " name one as matrix= to override it"
            )
        range = range or ("full" if fmt.is_jpeg or frame.color_range == _FULL_RANGE else "limited")
    layout = Frame(fmt, fmt.dtypes[0], None, frame.height, frame.width)
    if not (specs := layout.planes() or tuple(filter(None, [layout.whole()]))):
        raise ValueError(f"a frame in {fmt.name} must have an even width, not {frame.width}")
    views = tuple(_view(plane, spec) for plane, spec in zip(frame.planes, specs, strict=True))
    return views if len(views) > 1 else views[0], Tags(fmt, matrix, range)


def _layout(fmt: Format) -> tuple[Any, ...]:
    return fmt.components, fmt.white(fmt.dtypes[0]), fmt.shift, fmt.mosaic


def _view(plane: Any, spec: Any) -> np.ndarray:
    """FFmpeg's filters flip a picture by giving it a negative pitch."""
    strides = plane.line_size, *spec.strides()[1:]
    top = max(-plane.line_size, 0) * (spec.shape[0] - 1)
    return np.ndarray(spec.shape, spec.dtype.numpy, plane, top, strides)
