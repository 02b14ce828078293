"""This module mirrors OpenCV's `cvtColor`, `warpAffine`, `warpPerspective` and `remap`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels import cvt_color as operator
from opkernels import warp
from opkernels._core.entries import entry
from opkernels._core.integers import whole
from opkernels._core.tensor import Array
from opkernels._kernels.pixels.formats import FORMATS, Format
from opkernels._kernels.tables import on_host
from opkernels._runtime import discovery, interop
from opkernels.cvt_color import modes

# These are OpenCV's INTER_*, BORDER_* and WARP_* constants. It warps INTER_AREA as INTER_LINEAR.
_METHODS = {0: "nearest", 1: "linear", 2: "cubic", 3: "linear"}
_BORDERS = dict(
    enumerate(("constant", "replicate", "reflect", "wrap", "reflect_101", "transparent"))
)
_METHOD_BITS, _INVERSE_MAP, _RELATIVE_MAP, _ISOLATED = 7, 16, 32, 16
_FRACTIONS = 32  # A fixed-point map counts in this many parts of a pixel.

_param = functools.cache(operator.Param)
_warp_param = functools.lru_cache(64)(warp.Param)


@entry
def cvt_color(
    src: Array,
    mode: str | int | None = None,
    dst: Array = None,
    dstCn: int = 0,
    hint: int = 0,
    *,
    code: str | int | None = None,
    matrix: str | None = None,
    range: str | None = None,
    chroma: str | None = None,
    siting: str | None = None,
    device: str | None = None,
    out: Array = None,
) -> Array:
    """Call `opkernels.cvt_color.op` without a `Param`. `mode` is OpenCV's name or its constant.

    `code` is OpenCV's keyword for `mode`. As in OpenCV, `dst` may be `src` itself, and it is filled
    and returned only if it has the result's shape and dtype. `out` must fit, and saves a copy.
    `dstCn` may add or drop an alpha channel, where there is a mode for that.
    `hint` changes nothing.

    >>> import numpy as np
    >>> cvt_color(np.array([[[255, 0, 0]]], np.uint8), "RGB2GRAY")
    array([[76]], dtype=uint8)
    """
    if code is not None and mode is not None:
        raise TypeError("give the conversion as either mode or code, not both")
    if dst is not None and out is not None:
        raise TypeError("give either dst or out, not both")
    if (mode := code if mode is None else mode) is None:
        raise TypeError("cvt_color() needs the conversion, as mode or code")
    name = mode if isinstance(mode, str) and mode in modes.MODES else modes.canonical(mode)
    if dstCn > 0:
        name = _for_result(name, dstCn, mode)
    if getattr(src, "ndim", 0) > 2:
        name, src = _for_channels(name, src, src.shape[-1])
    param = _param(name, matrix=matrix, range=range, chroma=chroma, siting=siting)
    result = operator.op(src, param, device, out=out)
    if dst is None or (target := fitting_dst(dst, result.shape, result.dtype)) is None:
        return result
    target[...] = result
    return dst


def fitting_dst(dst: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Return `dst` as an array of the result's shape, or None if OpenCV would leave it alone.

    To OpenCV, (H, W, 1) is the same image as (H, W).
    """
    if dst is None:
        return None
    if not hasattr(dst, "shape"):
        raise TypeError(f"dst must be an array or None, not {dst!r:.60}")
    dst = dst[..., 0] if dst.shape[2:] == (1,) and len(shape) == 2 else dst
    return dst if (dst.shape, dst.dtype) == (shape, dtype) else None


def _channels(fmt: Format) -> int:
    """Return the channels of the one array that OpenCV stores this format in."""
    return fmt.planes[0].step


def _for_result(name: str, channels: int, given: str | int) -> str:
    """Return the mode whose result has so many channels."""
    source, target = modes.MODES[name]
    if channels == _channels(target):
        return name
    if target.model == "RGB" and channels in (3, 4):
        wanted = source, FORMATS[(target.name + "A")[:channels]]
        if other := next((each for each, pair in modes.MODES.items() if pair == wanted), None):
            return other
    raise ValueError(f"dstCn must be 0 or {_channels(target)} for mode {given}, not {channels}")


def _for_channels(name: str, src: Array, channels: int) -> tuple[str, Array]:
    """OpenCV lets a colour source have an alpha channel or not, whatever the mode says."""
    source, target = modes.MODES[name]
    if source.model != "RGB" or {channels, _channels(source)} != {3, 4}:
        return name, src
    if (other := name.replace(source.name, (source.name + "A")[:channels], 1)) in modes.MODES:
        return other, src
    return name, src[..., :3] if "A" not in target.channels else src


@entry
def warp_affine(
    src: Array, M: Array, dsize: Sequence[int] | None, dst: Array = None, flags: int = 1,
    borderMode: int = 0, borderValue: Any = 0, hint: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Warp an image as `cv2.warpAffine` does. `dsize` is (width, height).

    As in OpenCV, one number as `borderValue` fills only the first channel, and the others get 0.

    >>> import numpy as np
    >>> warp_affine(np.array([[0, 100]], np.uint8), np.array([[1, 0, -0.25], [0, 1, 0]]), (2, 1))
    array([[25, 75]], dtype=uint8)
    """
    (a, b, _), (c, d, _) = matrix = _matrix(M, 2)
    # OpenCV takes the inverse of a singular matrix to be 0.
    if not whole("flags", flags, 0) & _INVERSE_MAP and a * d == b * c:
        matrix, flags = np.zeros((2, 3)), flags | _INVERSE_MAP
    return _warped(src, _size(dsize), dst, flags, borderMode, borderValue, device, matrix=matrix)


@entry
def warp_perspective(
    src: Array, M: Array, dsize: Sequence[int] | None, dst: Array = None, flags: int = 1,
    borderMode: int = 0, borderValue: Any = 0, hint: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Warp an image as `cv2.warpPerspective` does. The arguments are those of `warp_affine`.

    >>> import numpy as np
    >>> warp_perspective(np.array([[10, 30]], np.uint8), np.diag([2.0, 1, 1]), (3, 1))
    array([[10, 20, 30]], dtype=uint8)
    """
    matrix = _matrix(M, 3)
    return _warped(src, _size(dsize), dst, flags, borderMode, borderValue, device, matrix=matrix)


@entry
def remap(
    src: Array, map1: Array, map2: Array, interpolation: int, dst: Array = None,
    borderMode: int = 0, borderValue: Any = 0, hint: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Sample an image as `cv2.remap` does, at float32 coordinates or OpenCV's fixed-point ones.

    Fixed-point and relative maps are converted on the host at each call, so float32 is faster.

    >>> import numpy as np
    >>> remap(np.array([[10, 30]], np.uint8), np.float32([[[0.5, 0]]]), None, 1)
    array([[20]], dtype=uint8)
    """
    maps = [each for each in (map1, map2) if each is not None and 0 not in np.shape(each)]
    if not maps or len(shape := np.shape(maps[0])) not in (2, 3):
        raise ValueError("map1 must have shape (height, width, 2), or (height, width) with map2")
    maps = [each[..., 0] if np.shape(each)[2:] == (1,) else each for each in maps]
    if interop.view(maps[0], "map1").dtype == np.int16 and shape[2:] == (2,):
        points = on_host("map1", maps[0])
        if maps[1:]:
            down, across = np.divmod(on_host("map2", maps[1]) % _FRACTIONS**2, _FRACTIONS)
            points += np.stack([across, down], -1) / _FRACTIONS
        maps = [points.astype(np.float32)]
    if whole("interpolation", interpolation, 0) & _RELATIVE_MAP:
        points = np.dstack([on_host("map1", each) for each in maps])
        maps = [(points + np.dstack(np.meshgrid(*map(np.arange, shape[1::-1])))).astype(np.float32)]
    flags = interpolation & _METHOD_BITS
    return _warped(src, shape[:2], dst, flags, borderMode, borderValue, device, map=tuple(maps))


def _matrix(given: Array, rows: int) -> np.ndarray:
    if (matrix := on_host("M", given)).shape != (rows, 3):
        raise ValueError(f"M must have shape ({rows}, 3), not {matrix.shape}")
    return matrix


def _size(dsize: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return (height, width), or None for the source's size."""
    if dsize is not None and np.shape(dsize) != (2,):
        raise ValueError(f"dsize must be (width, height), not {dsize!r}")
    return None if dsize is None or min(dsize) <= 0 else (dsize[1], dsize[0])


def _warped(
    src: Array, size: tuple[int, ...] | None, dst: Array, flags: int, border: int, value: Any,
    device: str | None, **coordinates: Array,
) -> Array:  # fmt: skip
    if not (method := _METHODS.get(whole("flags", flags, 0) & _METHOD_BITS)):
        raise ValueError(
            "the interpolation must be INTER_NEAREST, INTER_LINEAR, INTER_CUBIC or INTER_AREA,"
            f" not {flags & _METHOD_BITS}"
        )
    if (border := whole("borderMode", border, 0) & ~_ISOLATED) not in _BORDERS:
        raise ValueError(f"borderMode must be one of OpenCV's BORDER_* constants, not {border}")
    view = interop.view(src, "src")
    if len(getattr(view, "shape", ())) not in (2, 3):
        raise ValueError("src must be an array of shape (H, W) or (H, W, C)")
    if view.shape[2:] == (1,):
        src, view = src[..., 0], view[..., 0]
    size, channels = size or view.shape[:2], (*view.shape, 1)[2]
    fill = [*np.ravel(0 if value is None else value).tolist(), 0, 0, 0][: min(channels, 4)]
    if view.dtype.kind == "u":
        fill = [min(max(round(x), 0), 256**view.dtype.itemsize - 1) for x in fill]
    out = fitting_dst(dst, (*size, *view.shape[2:]), src.dtype)
    kind = _BORDERS[border]
    if kind == "transparent" and out is None:  # OpenCV would leave those pixels uninitialised.
        kind, fill = "constant", [0]
    param = _warp_param(
        tuple(size), method=method, border=kind, inverse=bool(flags & _INVERSE_MAP),
        fill=tuple(fill[:1] if len(set(fill)) == 1 else fill),
    )  # fmt: skip
    if out is not None and _may_overlap(view, interop.view(out, "dst")):
        src = src.clone() if hasattr(src, "clone") else src.copy()
    result = warp.op(src, param, device, out=out, **coordinates)
    return result if out is None else dst


def _may_overlap(a: Array, b: Array) -> bool:
    home = discovery.home(a, "src")
    return home is discovery.home(b, "dst") and home.overlap(a, b)
