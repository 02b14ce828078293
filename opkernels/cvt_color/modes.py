"""This module lists the pairs of formats that can be converted, and OpenCV's names for them."""

import difflib
import numbers
import re

from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.formats import FORMATS, Format

_COLOURS = ("RGB", "BGR", "RGBA", "BGRA")
_SUBSAMPLED = [f.name for f in FORMATS.values() if f.subsampled]
_PAIRS = [
    *((a, b) for a in (*_COLOURS, "GRAY") for b in (*_COLOURS, "GRAY") if a != b),
    *(pair for a in ("RGB", "BGR") for b in ("YUV", "YCRCB") for pair in ((a, b), (b, a))),
    *((a, b) for a in _SUBSAMPLED for b in (*_COLOURS, "GRAY")),
    *((a, b) for a in _COLOURS for b in _SUBSAMPLED if FORMATS[b].bits == 8),
]


def _name(src: Format, dst: Format) -> str:
    if src.subsampled:
        return f"YUV2{dst.name}_{src.name}"
    return f"{src.name}2YUV_{dst.name}" if dst.subsampled else f"{src.name}2{dst.name}"


MODES = {_name(FORMATS[a], FORMATS[b]): (FORMATS[a], FORMATS[b]) for a, b in _PAIRS}


def _each(pattern: str, formats: str, colours: str = "RGB BGR") -> list[str]:
    return [pattern.format(colour, fmt) for fmt in formats.split() for colour in colours.split()]


_DECODE, _ENCODE, _ALPHA = "YUV2{}_{}", "{}2YUV_{}", "RGBA BGRA"
# Each key is an OpenCV COLOR_* constant, and its modes are numbered consecutively from there.
# Modes that share a constant are equivalent, so only one of them is listed.
_RUNS = {
    0: ["BGR2BGRA", "BGRA2BGR", "BGR2RGBA", "RGBA2BGR", "BGR2RGB", "BGRA2RGBA"],
    6: ["BGR2GRAY", "RGB2GRAY", "GRAY2BGR", "GRAY2BGRA", "BGRA2GRAY", "RGBA2GRAY"],
    36: ["BGR2YCRCB", "RGB2YCRCB", "YCRCB2BGR", "YCRCB2RGB"],
    82: ["BGR2YUV", "RGB2YUV", "YUV2BGR", "YUV2RGB"],
    90: _each(_DECODE, "NV12 NV21") + _each(_DECODE, "NV12 NV21", _ALPHA),
    98: _each(_DECODE, "YV12 I420") + _each(_DECODE, "YV12 I420", _ALPHA),
    106: ["YUV2GRAY_I420", *_each(_DECODE, "UYVY")],
    111: _each(_DECODE, "UYVY", _ALPHA),
    115: _each(_DECODE, "YUY2 YVYU") + _each(_DECODE, "YUY2 YVYU", _ALPHA),
    123: _each(_DECODE, "UYVY YUY2", "GRAY"),
    127: _each(_ENCODE, "I420 YV12", "RGB BGR RGBA BGRA"),
    143: _each(_ENCODE, "UYVY", "RGB BGR RGBA BGRA"),
    147: _each(_ENCODE, "YUY2 YVYU") + _each(_ENCODE, "YUY2 YVYU", _ALPHA),
}
CODES = {code: name for first, names in _RUNS.items() for code, name in enumerate(names, first)}


def canonical(mode: str | int) -> str:
    """Return the key in MODES for any of OpenCV's spellings of a mode, or for its constant."""
    if isinstance(mode, numbers.Integral) and not isinstance(mode, bool):
        if mode not in CODES:
            raise ValueError(f"mode {mode} is none of the OpenCV modes that opkernels supports")
        return CODES[int(mode)]
    if not isinstance(mode, str):
        raise TypeError(f'mode must be a name such as "YUV2RGB_NV12", not {mode!r}')
    name = mode.upper().removeprefix("COLOR_").replace("YCR_CB", "YCRCB")
    name = {"YUV2GRAY_420": "YUV2GRAY_I420"}.get(name, name)
    if old := re.fullmatch(r"YUV420(S?)P2(\w+)", name):
        name = f"YUV2{old[2]}_{'NV21' if old[1] else 'YV12'}"
    stem, _, suffix = name.partition("_")
    if fmt := formats.find(suffix):
        name = f"{stem}_{fmt.name}"
    if name not in MODES:
        near = ", ".join(difflib.get_close_matches(name, MODES) or ["YUV2RGB_NV12", "RGB2GRAY"])
        raise ValueError(f"mode must be one of the conversions, such as {near}; not {mode!r}")
    return name
