"""This module defines the pixel formats: where each sample lies in memory, and what it means."""

import difflib
from typing import NamedTuple

from opkernels._core.dtypes import FLOAT32, UINT8, UINT16, DType

ANY_DTYPE = (UINT8, UINT16, FLOAT32)


class Component(NamedTuple):
    """Pixel (y, x) has this component in row y >> y_shift, at (x >> x_shift) * step + offset."""

    name: str
    plane: int
    step: int
    offset: int
    x_shift: int = 0
    y_shift: int = 0


class Plane(NamedTuple):
    """A plane has `step` samples for each of its pixels. Their meanings repeat after `period`."""

    step: int
    period: int
    x_shift: int
    y_shift: int

    def rows(self, height: int) -> int:
        return (height + self.y_shift) >> self.y_shift

    def columns(self, width: int) -> int:
        return (width + self.x_shift) >> self.x_shift


class Format(NamedTuple):
    """A format is a list of components, and the colour model that they belong to.

    In the model "YUV", U and V are Cb and Cr. A is alpha, and 0 is a sample of padding. OpenCV's
    formats have names in capitals, and FFmpeg's in lower case.
    """

    name: str
    model: str
    components: tuple[Component, ...]
    dtypes: tuple[DType, ...] = (UINT8,)
    bits: int = 0  # the significant bits of a sample, if they do not fill its dtype
    shift: int = 0  # the unused bits below them
    mosaic: str = ""  # the colours of a Bayer pattern's top-left 2×2, row by row

    @property
    def channels(self) -> str:
        return "".join(component.name for component in self.components)

    @property
    def planes(self) -> tuple[Plane, ...]:
        planes: dict[int, Plane] = {}
        for c in self.components:
            first = planes.get(c.plane, Plane(c.step, c.step, c.x_shift, c.y_shift))
            planes[c.plane] = first._replace(period=max(first.period, c.step))
        return tuple(planes[number] for number in sorted(planes))

    @property
    def x_shift(self) -> int:
        """Return 1 if two neighbouring pixels share their chroma, or else 0."""
        return self.components[-1].x_shift

    @property
    def y_shift(self) -> int:
        return self.components[-1].y_shift

    @property
    def is_video(self) -> bool:
        """Return whether this is one of video's YUV formats, whose usual range is limited."""
        return self.model == "YUV" and (self.x_shift > 0 or len(self.planes) > 1)

    @property
    def is_jpeg(self) -> bool:
        return self.name.startswith("yuvj")

    def white(self, dtype: DType) -> int:
        """Return the value of a full sample."""
        return 1 if dtype.kind == "f" else (1 << (self.bits or 8 * dtype.itemsize)) - 1


def packed(name: str, model: str, channels: str, dtypes: tuple[DType, ...] = ANY_DTYPE) -> Format:
    parts = tuple(Component(c, 0, len(channels), i) for i, c in enumerate(channels))
    return Format(name, model, parts, dtypes)


def _pairs(name: str, order: str) -> Format:
    """Return a 4:2:2 format that holds two pixels in four samples."""
    chroma = (Component(c, 0, 4, order.index(c), x_shift=1) for c in "UV")
    return Format(name, "YUV", (Component("Y", 0, 2, order.index("Y")), *chroma))


def _planar(name: str, sampling: str, bits: int = 8, pairs: str = "", high: bool = False) -> Format:
    """Return a planar format, or one whose chroma is interleaved in the order of `pairs`."""
    shifts = {"420": (1, 1), "422": (1, 0), "444": (0, 0)}[sampling]
    places = [(1, 2, pairs.index(c)) for c in "UV"] if pairs else [(1, 1, 0), (2, 1, 0)]
    chroma = (Component(c, *place, *shifts) for c, place in zip("UV", places, strict=True))
    return _deep(Format(name, "YUV", (Component("Y", 0, 1, 0), *chroma)), bits, high)


def _deep(fmt: Format, bits: int, high: bool = False) -> Format:
    dtypes = (UINT8 if bits == 8 else UINT16,)
    return fmt._replace(dtypes=dtypes, bits=bits, shift=(16 - bits) * high)


def _suffix(bits: int) -> str:
    return "" if bits == 8 else f"{bits}le"


_SAMPLINGS, _DEPTHS = ("420", "422", "444"), (8, 10, 12, 16)
_GBR = tuple(Component(c, plane, 1, 0) for plane, c in enumerate("GBR"))
MOSAICS = ("RGGB", "GRBG", "BGGR", "GBRG")

# These have a name that users can give.
FORMATS = {
    f.name: f
    for f in (
        *(packed(name, "RGB", name) for name in ("RGB", "BGR", "RGBA", "BGRA")),
        packed("GRAY", "GRAY", "L"),
        packed("YUV", "YUV", "YUV"),
        packed("YCRCB", "YUV", "YVU"),
        _pairs("YUY2", "YUYV"),
        *(_pairs(name, name) for name in ("YVYU", "UYVY")),
        _planar("NV12", "420", pairs="UV"),
        _planar("NV21", "420", pairs="VU"),
        _planar("P010", "420", 10, "UV", high=True),
        _planar("I420", "420"),
        _planar("YV12", "420"),  # In a single array, the V plane precedes the U plane.
        *(packed(f"{c}24".lower(), "RGB", c, (UINT8,)) for c in ("RGB", "BGR")),
        *(packed(f"{c}48le".lower(), "RGB", c, (UINT16,)) for c in ("RGB", "BGR")),
        *(packed(f"{c}64le".lower(), "RGB", c, (UINT16,)) for c in ("RGBA", "BGRA")),
        *(
            packed(c.lower(), "RGB", c, (UINT8,))
            for c in ("ARGB", "ABGR", "RGB0", "BGR0", "0RGB", "0BGR")
        ),
        *(_deep(packed(f"gray{n}le", "GRAY", "L"), n) for n in _DEPTHS[1:]),
        *(_deep(Format(f"gbrp{_suffix(n)}", "RGB", _GBR), n) for n in _DEPTHS),
        *(_pairs(f"{order}422".lower(), order) for order in ("YUYV", "YVYU", "UYVY")),
        *(_planar(f"yuv{s}p{_suffix(n)}", s, n) for s in _SAMPLINGS for n in _DEPTHS),
        *(_planar(f"yuvj{s}p", s) for s in _SAMPLINGS),
        _planar("nv16", "422", pairs="UV"),
        _planar("nv20le", "422", 10, "UV"),
        _planar("nv24", "444", pairs="UV"),
        _planar("nv42", "444", pairs="VU"),
        *(_planar(f"p{s[2]}{n}le", s, n, "UV", high=True) for s in _SAMPLINGS for n in _DEPTHS[1:]),
        *(
            _deep(packed(f"bayer_{m}{_suffix(n) or n}".lower(), "BAYER", "M"), n)._replace(mosaic=m)
            for m in MOSAICS
            for n in (8, 10, 12, 14, 16)
        ),
    )
}
_ALIASES = {
    "YU12": "I420", "IYUV": "I420", "YUYV": "YUY2", "YUNV": "YUY2", "Y422": "UYVY", "UYNV": "UYVY",
    "YCR_CB": "YCRCB", "GRAY8": "GRAY",
}  # fmt: skip


def find(name: str) -> Format | None:
    """Return the format of this name, in any letter case. The suffix "le" may be left out."""
    spellings = _ALIASES.get(name.upper(), name.upper()), name.lower(), f"{name.lower()}le"
    return next((FORMATS[each] for each in spellings if each in FORMATS), None)


def named(argument: str, name: str) -> Format:
    """Return the format of this name, or raise an error that suggests others."""
    if isinstance(name, str) and (fmt := find(name)):
        return fmt
    near = difflib.get_close_matches(f"{name!s:.40}".lower(), list(map(str.lower, FORMATS)))
    listed = ", ".join(near or ["rgb24", "nv12", "yuv420p"])
    raise ValueError(
        f"{argument} must be one of the pixel formats, such as {listed}; not {name!r:.60}"
    )
