"""This module lists OpenCV's conversions as pairs of formats, with their names and constants."""

import difflib
import numbers
import re

from opkernels._core.dtypes import FLOAT32, UINT8, UINT16
from opkernels._kernels.pixels import formats
from opkernels._kernels.pixels.formats import FORMATS, MOSAICS, Format, packed
from opkernels._kernels.pixels.spaces import SPACES

_COLOURS, _ALPHA = "RGB BGR", "RGBA BGRA"
_ALL = f"{_COLOURS} {_ALPHA}"
_VIDEO = "NV12 NV21 I420 YV12 YUY2 YVYU UYVY"


def _both_ways(others: dict[str, Format], colours: str) -> dict[str, tuple[Format, Format]]:
    """A key of `others` holds a prefix for the colour, a name and a suffix, between bars."""
    found = {}
    for pattern, other in others.items():
        prefix, name, suffix = pattern.split("|")
        for colour in colours.split():
            found[f"{prefix}{colour}2{name}{suffix}"] = FORMATS[colour], other
            found[f"{name}2{prefix}{colour}{suffix}"] = other, FORMATS[colour]
    return found


def _space(model: str) -> Format:
    return packed(model, model, "123", (UINT8, FLOAT32))


def _spelling(model: str) -> str:
    """Return a prefix for the colour, the space's name, and a suffix for the mode."""
    name = model.removeprefix("LINEAR_").removesuffix("_FULL")
    return f"{'L' * model.startswith('LINEAR_')}|{name}|{'_FULL' * model.endswith('_FULL')}"


def _bayer(mosaic: str, model: str) -> Format:
    return packed(f"BAYER{mosaic}", model, "M", (UINT8, UINT16))._replace(mosaic=mosaic)


_PREMULTIPLIED = packed("MRGBA", "PREMULTIPLIED", "RGBA", (UINT8,))
MODES = {
    **{
        f"{a}2{b}": (FORMATS[a], FORMATS[b])
        for a in f"{_ALL} GRAY".split()
        for b in f"{_ALL} GRAY".split()
        if a != b
    },
    **_both_ways({f"|{name}|": FORMATS[name] for name in ("YUV", "YCRCB")}, _COLOURS),
    **_both_ways({"|XYZ|": packed("XYZ", "XYZ", "XYZ")}, _COLOURS),
    **_both_ways({_spelling(model): _space(model) for model in SPACES}, _COLOURS),
    **_both_ways(
        {f"|BGR{n}|": packed(f"BGR{n}", n, "12", (UINT8,)) for n in ("565", "555")}, f"{_ALL} GRAY"
    ),
    **_both_ways({"|MRGBA|": _PREMULTIPLIED}, "RGBA"),
    **{
        f"YUV2{b}_{a}": (FORMATS[a], FORMATS[b])
        for a in f"{_VIDEO} P010".split()
        for b in f"{_ALL} GRAY".split()
    },
    **{f"{a}2YUV_{b}": (FORMATS[a], FORMATS[b]) for a in _ALL.split() for b in _VIDEO.split()},
    **{
        f"BAYER{m}2{b}": (_bayer(m, "BAYER"), FORMATS[b])
        for m in MOSAICS
        for b in f"{_ALL} GRAY".split()
    },
    **{
        f"BAYER{m}2{b}_EA": (_bayer(m, "BAYER_EA"), FORMATS[b])
        for m in MOSAICS
        for b in _COLOURS.split()
    },
}


def _each(pattern: str, formats: str, colours: str = _COLOURS) -> list[str]:
    return [pattern.format(colour, fmt) for fmt in formats.split() for colour in colours.split()]


def _bit_fields(name: str) -> list[str]:
    return [
        pattern.format(colour, name)
        for colours in ("BGR RGB", "BGRA RGBA", "GRAY")
        for pattern in ("{}2{}", "{1}2{0}")
        for colour in colours.split()
    ]


_DECODE, _ENCODE, _TO, _FROM, _BGR = "YUV2{}_{}", "{}2YUV_{}", "{}2{}", "{1}2{0}", "BGR RGB"
_BAYER = " ".join(f"BAYER{mosaic}" for mosaic in MOSAICS)
# Each key is an OpenCV COLOR_* constant, and its modes are numbered consecutively from there.
# Modes that share a constant are equivalent, so only one of them is listed.
_RUNS = {
    0: ["BGR2BGRA", "BGRA2BGR", "BGR2RGBA", "RGBA2BGR", "BGR2RGB", "BGRA2RGBA"],
    6: ["BGR2GRAY", "RGB2GRAY", "GRAY2BGR", "GRAY2BGRA", "BGRA2GRAY", "RGBA2GRAY"],
    12: _bit_fields("BGR565") + _bit_fields("BGR555"),
    32: _each(_TO, "XYZ", _BGR) + _each(_FROM, "XYZ", _BGR),
    36: _each(_TO, "YCRCB", _BGR) + _each(_FROM, "YCRCB", _BGR) + _each(_TO, "HSV", _BGR),
    44: _each(_TO, "LAB", _BGR) + _each(_FROM, _BAYER, "BGR"),
    50: _each(_TO, "LUV HLS", _BGR) + _each(_FROM, "HSV LAB LUV HLS", _BGR),
    66: _each(_TO + "_FULL", "HSV HLS", _BGR) + _each(_FROM + "_FULL", "HSV HLS", _BGR),
    74: _each(_TO, "LAB LUV", "LBGR LRGB") + _each(_FROM, "LAB LUV", "LBGR LRGB"),
    82: _each(_TO, "YUV", _BGR) + _each(_FROM, "YUV", _BGR) + _each(_FROM, _BAYER, "GRAY"),
    90: _each(_DECODE, "NV12 NV21") + _each(_DECODE, "NV12 NV21", _ALPHA),
    98: _each(_DECODE, "YV12 I420") + _each(_DECODE, "YV12 I420", _ALPHA),
    106: ["YUV2GRAY_I420", *_each(_DECODE, "UYVY")],
    111: _each(_DECODE, "UYVY", _ALPHA),
    115: _each(_DECODE, "YUY2 YVYU") + _each(_DECODE, "YUY2 YVYU", _ALPHA),
    123: [*_each(_DECODE, "UYVY YUY2", "GRAY"), "RGBA2MRGBA", "MRGBA2RGBA"],
    127: _each(_ENCODE, "I420 YV12", _ALL),
    135: _each(_FROM + "_EA", _BAYER, "BGR") + _each(_FROM, _BAYER, "BGRA"),
    143: _each(_ENCODE, "UYVY", _ALL),
    147: _each(_ENCODE, "YUY2 YVYU") + _each(_ENCODE, "YUY2 YVYU", _ALPHA),
    155: _each(_TO, "OKLAB", _BGR) + _each(_FROM, "OKLAB", _BGR),
}
CODES = {code: name for first, names in _RUNS.items() for code, name in enumerate(names, first)}
_VNG = range(62, 66)
# OpenCV's short names give the second row's second and third colours.
_SHORT_MOSAICS = {mosaic[3] + mosaic[2]: mosaic for mosaic in MOSAICS}


def canonical(mode: str | int) -> str:
    """Return the key in MODES for any of OpenCV's spellings of a mode, or for its constant."""
    is_code = isinstance(mode, numbers.Integral) and not isinstance(mode, bool)
    if not is_code and not isinstance(mode, str):
        raise TypeError(f'mode must be a name such as "YUV2RGB_NV12", not {mode!r}')
    if mode in _VNG or str(mode).upper().endswith("_VNG"):
        raise ValueError(f"mode {mode} is VNG demosaicing, which is not supported: use an _EA mode")
    if not isinstance(mode, str):
        if mode not in CODES:
            raise ValueError(f"mode {mode} is none of the OpenCV modes that opkernels supports")
        return CODES[int(mode)]
    name = mode.upper().removeprefix("COLOR_").replace("YCR_CB", "YCRCB").replace("M_RGBA", "MRGBA")
    name = {"YUV2GRAY_420": "YUV2GRAY_I420"}.get(name, name)
    if megengine := re.fullmatch(r"BT601_(YUV2\w+_\w+)", name):
        name = megengine[1]
    if old := re.fullmatch(r"YUV420(S?)P2(\w+)", name):
        name = f"YUV2{old[2]}_{'NV21' if old[1] else 'YV12'}"
    if bayer := re.fullmatch(r"BAYER_?([RGB]+)(2\w+)", name):
        name = f"BAYER{_SHORT_MOSAICS.get(bayer[1], bayer[1])}{bayer[2]}"
    stem, _, suffix = name.partition("_")
    if fmt := formats.find(suffix):
        name = f"{stem}_{fmt.name}"
    if name not in MODES:
        near = ", ".join(difflib.get_close_matches(name, MODES) or ["YUV2RGB_NV12", "RGB2GRAY"])
        raise ValueError(f"mode must be one of the conversions, such as {near}; not {mode!r}")
    return name
