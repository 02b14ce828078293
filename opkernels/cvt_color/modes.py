"""The modes: which pairs of formats convert, and OpenCV's names for them."""

import difflib
import re

from opkernels.image import formats
from opkernels.image.formats import FORMATS, Format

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


def canonical(mode: str) -> str:
    """The key in MODES for any of OpenCV's spellings."""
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
