"""This module mirrors `convolve2d` and `correlate2d` of `scipy.signal`."""

import functools
import operator
import sys
from typing import Any

import numpy as np

from opkernels import pad, slice
from opkernels._core import dtypes
from opkernels._core.entries import entry
from opkernels._core.param import one_of, real
from opkernels._core.tensor import Array
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move
from opkernels.functional import _layers

_BOUNDARIES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap",
    "symm": "symmetric", "symmetric": "symmetric",
}  # fmt: skip
_REVERSE = slice.Param(np.s_[::-1, ::-1])
_border = functools.lru_cache(64)(pad.Param)


@entry
def convolve2d(
    in1: Array,
    in2: Array,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    *,
    device: str | None = None,
    method: str | None = None,
) -> Array:
    """Convolve two 2-D arrays of real numbers. The arithmetic and the result are in float32.

    mode: "full"; "same", the size of `in1`; or "valid", where one array lies inside the other.
    boundary: what lies outside `in1`: "fill", which is `fillvalue`; "wrap"; or "symm", its mirror.
    method: "direct", "fft", "gemm" or "winograd". Each output is as accurate as a direct sum of its
        window, except with "fft", which is faster and spreads its rounding errors over a tile.

    It runs on `device`, or by default on the device that holds `in1`. The result is the same kind
    of array as `in1`.

    >>> convolve2d([[1, 2, 3]], [[1, 10]])
    array([[ 1., 12., 23., 30.]], dtype=float32)
    """
    return _filtered(
        in1, in2, mode, boundary, fillvalue, device, _layers.FLIPPED.preferring(method)
    )


@entry
def correlate2d(
    in1: Array,
    in2: Array,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    *,
    device: str | None = None,
    method: str | None = None,
) -> Array:
    """Cross-correlate two 2-D arrays. This is `convolve2d` without flipping `in2`.

    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same", "wrap")
    array([[21., 32., 13.]], dtype=float32)
    """
    kind = _layers.CONVOLUTION.preferring(method)
    return _filtered(in1, in2, mode, boundary, fillvalue, device, kind)


def _filtered(
    in1: Array,
    in2: Array,
    mode: str,
    boundary: str,
    fillvalue: Any,
    device: str | None,
    kind: _layers.Kind,
) -> Array:
    one_of("mode", mode, ("full", "valid", "same"))
    border = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
    value = real("fillvalue", np.ravel(fillvalue).item() if np.size(fillvalue) == 1 else fillvalue)
    with interop.current_stream(in1, in2):
        image, taps = _plane("in1", in1), _plane("in2", in2)
        swapped = mode == "valid" and not all(map(operator.ge, image.shape, taps.shape))
        if swapped:
            if not all(map(operator.le, image.shape, taps.shape)):
                raise ValueError(
                    'with mode="valid", one array must be at least as large as the other along both'
                    f" axes, not of shapes {tuple(image.shape)} and {tuple(taps.shape)}"
                )
            image, taps = _like(image, taps), image
        widths = tuple(_padding(size, mode, kind.flipped) for size in taps.shape)
        if mode != "valid" and (border != "constant" or value != 0):
            image = pad.op(image, _border(widths, mode=border, value=value), device)
            widths = (0, 0), (0, 0)
        settings = {"padding": widths, "layout": "NCHW"}
        y = _layers.run(kind, image[None, None], taps[None, None], None, settings, device)[0][0, 0]
        y = slice.op(y, _REVERSE, device) if swapped and not kind.flipped else y
        return interop.export_like(y, in1)


def _like(model: Array, array: Array) -> Array:
    """Return `array` as the same kind of array as `model`, on the same device."""
    seen, array = interop.view(model, "in1"), interop.view(array, "in2")
    home = discovery.home(seen, "in1")
    array = move(array, discovery.home(array, "in2"), home, seen)
    if not interop.is_tensor(model):
        return array
    if min(array.strides) < 0:  # PyTorch aborts the process if DLPack gives it such a stride.
        with home.selected():
            array = home.dense_copy(array, seen)
    return sys.modules["torch"].from_dlpack(array)


def _padding(taps: int, mode: str, flipped: bool) -> tuple[int, int]:
    """Return the padding before and after an axis."""
    if mode != "same":
        return (taps - 1, taps - 1) if mode == "full" else (0, 0)
    return (taps // 2, (taps - 1) // 2) if flipped else ((taps - 1) // 2, taps // 2)


def _plane(name: str, given: Any) -> Array:
    """Check that `given` is a 2-D array of real numbers, and return it as float32 on its device."""
    seen = interop.view(given, name)
    if isinstance(seen, list | tuple) or (
        hasattr(seen, "__array__") and not hasattr(seen, "strides")
    ):
        seen = np.asarray(seen)
    home = discovery.home(seen, name)
    if seen.ndim != 2 or not seen.size:
        raise ValueError(f"{name} must have two axes and not be empty, not shape {seen.shape}")
    if dtypes.of(seen.dtype).kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {seen.dtype}")
    if interop.is_tensor(given):
        return given.float()
    if isinstance(seen, np.ndarray):
        return np.asarray(seen, np.float32)
    return seen if seen.dtype == np.float32 else _layers.as_float32(seen, home, seen)
