"""A conversion holds all that decides a pixel's colour. Kernels are compiled for one."""

from typing import NamedTuple

from opkernels._core.dtypes import DType
from opkernels._core.param import one_of
from opkernels._kernels.pixels.formats import Format, packed

STANDARDS = {  # Each has the weights Kr and Kb.
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
RANGES = ("limited", "full")
CHROMAS = ("nearest", "linear")
SITINGS = ("left", "center", "top_left")


class Conversion(NamedTuple):
    src: Format
    dst: Format
    dtype: DType
    result: DType
    matrix: str | None = None
    range: str | None = None
    chroma: str = "nearest"
    siting: str = "left"
    like_opencv: bool = True  # whether OpenCV's arithmetic and conventions apply, where it has any
    source_range: str | None = None  # from YUV to YUV, if it differs from `range`

    @property
    def has_neighbours(self) -> bool:
        """Return whether a pixel's colour depends on the samples of other pixels."""
        return bool(self.src.mosaic) or (self.chroma == "linear" and self.src.x_shift == 1)


def unchanged(channels: int, dtype: DType) -> Conversion:
    """Return the conversion that copies up to four interleaved channels."""
    fmt = packed("", "RGB", "RGBA"[:channels])
    return Conversion(fmt, fmt, dtype, dtype)


def checked_options(
    src: Format,
    dst: Format,
    matrix: str | None,
    range: str | None,
    chroma: str | None,
    siting: str | None,
) -> dict[str, str | None]:
    """Check that these options are known and apply to this conversion, and return them."""
    options = known_options(matrix, range, chroma, siting)
    models = src.model, dst.model
    if (matrix or range) and not (
        ("YUV" in models and (src.model != dst.model or src.is_video or dst.is_video))
        or models == ("RGB", "GRAY")
    ):
        raise ValueError(
            f"matrix and range must be None from {src.name} to {dst.name},"
            + (" which only moves channels" if src.model in (dst.model, "GRAY") else " with no YUV")
        )
    if matrix and models == ("YUV", "YUV"):
        raise ValueError(
            f"matrix must be None from {src.name} to {dst.name}, which keeps the source's matrix."
            " To change it, convert to rgb48le and back"
        )
    if (
        range == "limited"
        and all(f.is_jpeg for f in (src, dst) if f.model == "YUV")
        and (jpeg := [f.name for f in (src, dst) if f.is_jpeg])
    ):
        raise ValueError(f'{jpeg[0]} has full range, so range cannot be "limited"')
    return options


def known_options(
    matrix: str | None, range: str | None, chroma: str | None, siting: str | None
) -> dict[str, str | None]:
    return {
        "matrix": one_of("matrix", matrix, (None, *STANDARDS)),
        "range": one_of("range", range, (None, *RANGES)),
        "chroma": one_of("chroma", chroma, (None, *CHROMAS)),
        "siting": one_of("siting", siting, (None, *SITINGS)),
    }


def between(
    src: Format,
    dst: Format,
    dtype: DType,
    result: DType,
    *,
    like_opencv: bool,
    matrix: str | None = None,
    range: str | None = None,
    chroma: str | None = None,
    siting: str | None = None,
) -> Conversion:
    """Return the conversion, with the defaults of the options that are None."""
    chroma = chroma or ("nearest" if like_opencv else "linear")
    if siting and chroma == "nearest":
        raise ValueError('siting needs chroma="linear"')
    if src.x_shift == dst.x_shift and src.y_shift == dst.y_shift:
        chroma, siting = "nearest", "left"  # Nothing is resampled, so all share one build.
    siting = siting or ("center" if src.is_jpeg or dst.is_jpeg else "left")
    return Conversion(src, dst, dtype, result, matrix, range, chroma, siting, like_opencv)
