"""This module mirrors OpenCV's `filter2D`, `sepFilter2D`, `GaussianBlur` and `blur`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core import dtypes
from opkernels._core.entries import entry
from opkernels._core.integers import pair, whole
from opkernels._core.param import real
from opkernels._core.tensor import Array
from opkernels._kernels.filter import Pass, Settings, calls
from opkernels._runtime import interop
from opkernels.functional._like_opencv import fitting_dst

# These are OpenCV's BORDER_* and CV_* constants.
_BORDERS, _ISOLATED = ("zeros", "replicate", "symmetric", "circular", "reflect"), 16
_DEPTHS = "uint8", "int8", "uint16", "int16", "int32", "float32", "float64", "float16"
# Without a sigma, OpenCV takes the first half of a small Gaussian from this table, in 256ths.
_SMALL_GAUSSIANS = {
    1: (256,),
    3: (64, 128),
    5: (16, 64, 96),
    7: (8, 28, 56, 72),
    9: (4, 13, 30, 51, 60),
}
_MAX_SIZE = 1 << 20


@entry
def filter2d(
    src: Array, ddepth: int, kernel: Array, dst: Array = None, anchor: Sequence[int] = (-1, -1),
    delta: float = 0, borderType: int = 4, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Correlate each channel of (H, W) or (H, W, C) with `kernel`, as `cv2.filter2D` does.

    ddepth: the result's dtype, as a constant such as `cv2.CV_32F`, or -1 for that of `src`. An
        integer is rounded to the nearest, and saturates.
    dst: an array to fill. As in OpenCV, one of another shape or dtype is left as it is.
    anchor: the (x, y) in `kernel` that lies over each pixel. -1 is the centre.

    >>> filter2d(np.array([[10, 20, 200]], np.uint8), -1, np.array([[1, 0, 1]]))
    array([[ 40, 210,  40]], dtype=uint8)
    """
    weights = np.atleast_2d(_weights("kernel", kernel))
    if weights.ndim != 2:
        raise ValueError(f"kernel must have two axes, not shape {weights.shape}")
    padding = _padding(weights.shape, anchor)
    only = Pass((0, 1), weights.shape, padding, _border(borderType), weights.tobytes())
    return _filtered(src, (only,), dst, device, ddepth, delta, skips_zeros=True)


@entry
def sep_filter2d(
    src: Array, ddepth: int, kernelX: Array, kernelY: Array, dst: Array = None,
    anchor: Sequence[int] = (-1, -1), delta: float = 0, borderType: int = 4, *,
    device: str | None = None,
) -> Array:  # fmt: skip
    """Correlate rows with `kernelX` and columns with `kernelY`, as `cv2.sepFilter2D` does.

    >>> sep_filter2d(np.array([[10, 20, 200]], np.uint8), 3, [1, 0, -1], [1])
    array([[   0, -190,    0]], dtype=int16)
    """
    lines = _weights("kernelY", kernelY), _weights("kernelX", kernelX)
    if any(line.size != max(line.shape, default=1) for line in lines):
        shapes = f"{lines[1].shape} and {lines[0].shape}"
        raise ValueError(f"kernelX and kernelY must each be one row or one column, not {shapes}")
    return _filtered(src, _separable(lines, anchor, borderType), dst, device, ddepth, delta)


@entry
def gaussian_blur(
    src: Array, ksize: Sequence[int] | None, sigmaX: float, dst: Array = None, sigmaY: float = 0,
    borderType: int = 4, hint: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Blur as `cv2.GaussianBlur` does. `ksize` is (width, height), and each is odd.

    A size of 0 follows from its sigma, and a sigma of 0 from its size. `hint` changes nothing.

    >>> gaussian_blur(np.array([[0, 0, 100, 0, 0]], np.uint8), (3, 3), 0)
    array([[ 0, 25, 50, 25,  0]], dtype=uint8)
    """
    sigmas = real("sigmaX", sigmaX), real("sigmaY", sigmaY)
    sizes = (0, 0) if ksize is None else pair("ksize", ksize, -math.inf)
    dtype = getattr(interop.view(src, "src"), "dtype", None)
    return _filtered(src, _gaussians(sizes, sigmas, dtype, _code(borderType)), dst, device)


@entry
def blur(
    src: Array, ksize: Sequence[int], dst: Array = None, anchor: Sequence[int] = (-1, -1),
    borderType: int = 4, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Take the mean of a box of (width, height), as `cv2.blur` does.

    >>> blur(np.array([[0, 0, 90, 0, 0]], np.uint8), (3, 1))
    array([[ 0, 30, 30, 30,  0]], dtype=uint8)
    """
    taps, border = _checked_sizes(pair("ksize", ksize, 1))[::-1], _border(borderType)
    each = enumerate(zip(taps, _padding(taps, anchor), strict=True))
    boxes = tuple(Pass((i,), (n,), (sides,), border, divisor=n) for i, (n, sides) in each)
    return _filtered(src, boxes, dst, device)


def _filtered(
    src: Array, passes: Sequence[Pass], dst: Array, device: str | None, ddepth: int = -1,
    delta: float = 0, skips_zeros: bool = False,
) -> Array:  # fmt: skip
    is_number = isinstance(ddepth, int | np.integer)
    if not is_number or whole("ddepth", ddepth, -1) >= len(_DEPTHS):
        kind = ValueError if is_number else TypeError
        raise kind(f"ddepth must be -1 or one of OpenCV's CV_8U to CV_16F, not {ddepth!r}")
    with interop.current_stream(src, dst):
        x = calls.as_array("src", src)
        if x.ndim not in (2, 3) or not x.size:
            raise ValueError(f"src must be an image of shape (H, W) or (H, W, C), not {x.shape}")
        if x.dtype.kind in "bc":
            raise TypeError(f"src must hold integers or real floats, not {x.dtype}")
        x = x[..., 0] if x.shape[2:] == (1,) else x
        dtype = dtypes.of(x.dtype if ddepth < 0 else _DEPTHS[ddepth])
        out = None if dst is None else fitting_dst(interop.view(dst, "dst"), x.shape, dtype.numpy)
        settings = Settings(dtype, delta=real("delta", delta), skips_zeros=skips_zeros)
        result = calls.run(x, passes, settings, device, out)
        if out is None:
            return calls.exported(result, src)
        interop.note_written(dst)
        return dst


def _weights(name: str, given: Any) -> np.ndarray:
    if np.iscomplexobj(weights := calls.on_host(name, given)) or not weights.size:
        raise ValueError(f"{name} must hold real numbers, and at least one")
    return weights


def _separable(lines: Sequence[np.ndarray], anchor: Any, border: int) -> tuple[Pass, ...]:
    each = enumerate(zip(lines, _padding([line.size for line in lines], anchor), strict=True))
    return tuple(
        Pass((i,), (w.size,), (sides,), _border(border), w.tobytes()) for i, (w, sides) in each
    )


@functools.lru_cache(64)
def _gaussians(
    sizes: tuple[int, int], sigmas: tuple[float, float], dtype: Any, border: int
) -> tuple[Pass, ...]:
    sigmas = sigmas[0], sigmas[1] if sigmas[1] > 0 else sigmas[0]
    reach = 3 if dtype == np.uint8 else 4  # in sigmas, on each side
    taps = [
        n if n > 0 or not 0 < sigma < math.inf else round(2 * reach * sigma + 1) | 1
        for n, sigma in zip(sizes, sigmas, strict=True)
    ]
    if not all(n > 0 and n % 2 for n in _checked_sizes(taps)):
        raise ValueError(f"each side of ksize must be odd, or 0 with a positive sigma, not {sizes}")
    bits = 8 if dtype == np.uint8 else 16 if dtype == np.uint16 else 0
    return _separable([_gaussian(taps[i], sigmas[i], bits) for i in (1, 0)], (-1, -1), border)


def _gaussian(taps: int, sigma: float, bits: int) -> np.ndarray:
    """Return OpenCV's weights. For unsigned integers, their running sum has `bits` places."""
    if sigma <= 0 and taps in _SMALL_GAUSSIANS:
        half = np.array(_SMALL_GAUSSIANS[taps]) / 256
        return np.concatenate([half, half[-2::-1]])
    sigma = sigma if sigma > 0 else 0.15 * taps + 0.35
    bell = np.exp(-0.5 * np.square((np.arange(taps) - taps // 2) / sigma))
    bell /= bell.sum()
    if not bits:
        return bell
    side = np.diff(np.rint(bell[: taps // 2].cumsum() * 2**bits), prepend=0) / 2**bits
    return np.concatenate([side, [1 - 2 * side.sum()], side[::-1]])


def _checked_sizes(sizes: Sequence[int]) -> Sequence[int]:
    if max(sizes) > _MAX_SIZE:
        raise ValueError(f"each side of the window must be at most {_MAX_SIZE}, not {max(sizes)}")
    return sizes


def _padding(taps: Sequence[int], anchor: Any) -> tuple[tuple[int, int], ...]:
    given = (-1, -1) if anchor is None else pair("anchor", anchor, -1)[::-1]
    befores = [n // 2 if at < 0 else at for n, at in zip(taps, given, strict=True)]
    if any(at >= n for n, at in zip(taps, befores, strict=True)):
        raise ValueError(f"anchor must lie inside the {taps[1]}×{taps[0]} kernel, not at {anchor}")
    return tuple((at, n - 1 - at) for n, at in zip(taps, befores, strict=True))


def _code(border: Any) -> int:
    if (code := whole("borderType", border, 0) & ~_ISOLATED) >= len(_BORDERS):
        raise ValueError(
            f"borderType must be any BORDER_* of OpenCV's but BORDER_TRANSPARENT, not {border}"
        )
    return code


def _border(border: Any) -> str:
    return _BORDERS[_code(border)]
