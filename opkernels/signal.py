"""These are the convolutions of `scipy.signal`, with its arguments, results and exceptions.

Each also takes CuPy, PyOpenCL and PyTorch arrays, and a `device`. It runs there, or by default on
the device that holds `in1`. The result is the same kind of array as `in1`.

>>> convolve([1, 2, 3], [1, 10])
array([ 1, 12, 23, 30])
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkernels._core.entries import entry, warn_caller
from opkernels._core.tensor import Array, Shape
from opkernels._kernels.filter import Pass, Settings, calls
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import move, to_host

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]

_BORDERS = {
    "fill": "zeros", "pad": "zeros", "wrap": "circular", "circular": "circular",
    "symm": "symmetric", "symmetric": "symmetric",
}  # fmt: skip


@entry
def convolve(
    in1: Array, in2: Array, mode: str = "full", method: str = "auto", *, device: str | None = None
) -> Array:
    """Convolve two arrays that have the same number of axes.

    mode: "full"; "same", the size of `in1`; or "valid", where one array lies inside the other.
    method: with "auto" and "direct", each output is as accurate as a direct sum of its window. With
        "fft", which can be faster, an output's error depends on its neighbours too.

    >>> convolve([1, 2, 3], [1, 10], "same")
    array([ 1, 12, 23])
    """
    return _by_method(in1, in2, mode, method, device, correlates=False)


@entry
def correlate(
    in1: Array, in2: Array, mode: str = "full", method: str = "auto", *, device: str | None = None
) -> Array:
    """Cross-correlate, which is `convolve` with `in2` flipped and conjugated.

    >>> correlate([1, 2, 3], [1, 10])
    array([10, 21, 32,  3])
    """
    return _by_method(in1, in2, mode, method, device, correlates=True)


@entry
def fftconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: Any = None, *, device: str | None = None
) -> Array:
    """Convolve along `axes`, by default all, and broadcast along the rest. The result is floats.

    It uses FFT on overlapping tiles, or a direct sum where that is faster.

    >>> fftconvolve([[1, 2, 3]], [[1, 10], [2, 0]], axes=1)
    array([[ 1., 12., 23., 30.],
           [ 2.,  4.,  6.,  0.]])
    """
    with interop.current_stream(in1, in2):
        a, b = _operands(in1, in2, mode)
        if not (a.size and b.size):
            return calls.exported(calls.empty((0,), np.dtype(float), a), in1)
        own = [i for i in _axes(axes, a.ndim) if a.shape[i] != 1 != b.shape[i]]
        floats = (np.promote_types(x.dtype, "f" if x.dtype.kind in "fc" else "d") for x in (a, b))
        dtype = np.result_type(*floats) if own else np.result_type(a.dtype, b.dtype)
        return calls.exported(_convolved(a, b, mode, own, dtype, "fft", device), in1)


@entry
def oaconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: Any = None, *, device: str | None = None
) -> Array:
    """Convolve as `fftconvolve` does, since that already works in tiles.

    >>> oaconvolve([1, 2, 3], [1, 10], "valid")
    array([12., 23.])
    """
    return fftconvolve(in1, in2, mode, axes, device=device)


@entry
def convolve2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, *,
    device: str | None = None,
) -> Array:  # fmt: skip
    """Convolve two 2-D arrays.

    boundary: what lies outside `in1`: "fill", which is `fillvalue`; "wrap"; or "symm", its mirror.

    >>> convolve2d([[1, 2, 3]], [[1, 10]], boundary="wrap")
    array([[31, 12, 23, 31]])
    """
    return _in_2d("convolve2d", in1, in2, mode, boundary, fillvalue, device)


@entry
def correlate2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, *,
    device: str | None = None,
) -> Array:  # fmt: skip
    """Cross-correlate two 2-D arrays. The arguments are those of `convolve2d`.

    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same", "wrap")
    array([[21, 32, 13]])
    """
    return _in_2d("correlate2d", in1, in2, mode, boundary, fillvalue, device)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"{__name__} has no {name!r}: take what it lacks from scipy.signal")


def _by_method(
    in1: Array, in2: Array, mode: str, method: str, device: str | None, correlates: bool
) -> Array:
    with interop.current_stream(in1, in2):
        a, b = _operands(in1, in2, mode)
        if method not in ("auto", "direct", "fft"):
            raise ValueError(
                f"Acceptable method flags are 'auto', 'direct', or 'fft', not {method!r}."
            )
        if not (a.size and b.size):
            raise ValueError(f"the inputs cannot be empty, but have shapes {a.shape} and {b.shape}")
        dtype, b = np.result_type(a.dtype, b.dtype), _reversed_conjugate(b) if correlates else b
        result = _convolved(a, b, mode, range(a.ndim), dtype, method, device)
        if method == "fft" and isinstance(result, np.ndarray) and not np.isfinite(result).all():
            warn_caller(
                "Use of fft convolution on input with NAN or inf can spread them far: use"
                " method='auto' instead.",
                RuntimeWarning,
            )
        return calls.exported(result, in1)


def _in_2d(
    name: str, in1: Array, in2: Array, mode: str, boundary: str, fillvalue: Any, device: str | None
) -> Array:
    with interop.current_stream(in1, in2):
        a, b = calls.as_array("in1", in1), calls.as_array("in2", in2)
        if not a.ndim == b.ndim == 2 or not (a.size and b.size):
            raise ValueError(f"{name} inputs must both be 2-D arrays, not {a.shape} and {b.shape}")
        _check_mode(mode)
        if boundary not in _BORDERS:
            raise ValueError(
                f"Acceptable boundary flags are {', '.join(_BORDERS)}, not {boundary!r}."
            )
        dtype, correlates = np.result_type(a.dtype, b.dtype), name == "correlate2d"
        border = "zeros" if mode == "valid" else _BORDERS[boundary]
        fill = _fill(fillvalue, dtype) if _BORDERS[boundary] == "zeros" else 0
        windows = _windows(a.shape, b.shape, mode, (0, 1))
        if correlates and mode == "same":  # SciPy centres an even window differently here.
            windows = [range(k // 2, k // 2 + n) for n, k in zip(a.shape, b.shape, strict=True)]
        if correlates and mode == "valid" and math.prod(b.shape) > math.prod(a.shape):
            a, b = (x.conj() if x.dtype.kind == "c" else x for x in (a, b))  # SciPy swaps them.
        b = _reversed_conjugate(b) if correlates else b
        return calls.exported(_part(a, b, windows, dtype, "auto", device, border, fill), in1)


def _operands(in1: Array, in2: Array, mode: str) -> tuple[Array, Array]:
    a, b = calls.as_array("in1", in1), calls.as_array("in2", in2)
    if a.ndim != b.ndim:
        raise ValueError(
            f"in1 and in2 should have the same dimensionality, not shapes {a.shape} and {b.shape}"
        )
    _check_mode(mode)
    return a, b


def _check_mode(mode: str) -> None:
    if mode not in ("valid", "same", "full"):
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', not {mode!r}")


def _axes(axes: Any, ndim: int) -> Sequence[int]:
    if axes is None or not ndim:
        return range(ndim)
    try:
        given = list(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers, not {axes!r}") from None
    if not given:
        raise ValueError("when provided, axes cannot be empty")
    if not all(-ndim <= axis < ndim for axis in given):
        raise ValueError(f"axes exceeds dimensionality of input: {given} of {ndim} axes")
    if len({axis % ndim for axis in given}) < len(given):
        raise ValueError(f"all axes must be unique, not {given}")
    return [axis % ndim for axis in given]


def _fill(value: Any, dtype: np.dtype) -> complex:
    if np.size(value) != 1:
        raise ValueError(
            "`fillvalue` must be scalar or an array with one element, not empty or more"
        )
    if dtype.kind == "c" or not np.iscomplexobj(value):
        with contextlib.suppress(OverflowError):
            return np.asarray(value, dtype).item()
    raise ValueError(f"could not cast `fillvalue` directly to the output type, {dtype}")


def _reversed_conjugate(x: Array) -> np.ndarray:
    flipped = np.flip(to_host(x)).copy()
    return flipped.conj() if x.dtype.kind == "c" else flipped


def _windows(first: Shape, second: Shape, mode: str, axes: Sequence[int]) -> list[range]:
    """Return the part of the full convolution that a mode keeps, along each axis."""
    signs = {np.sign(first[i] - second[i]) for i in axes}
    if mode == "valid" and signs >= {1, -1}:
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, not"
            f" of shapes {first} and {second}"
        )
    windows = []
    for i, (n, k) in enumerate(zip(first, second, strict=True)):
        valid = range(min(n, k) - 1, max(n, k)) if i in axes else range(n + k - 1)
        windows.append(
            {
                "full": range(n + k - 1),
                "same": range((k - 1) // 2, (k - 1) // 2 + n),
                "valid": valid,
            }[mode]
        )
    return windows


def _convolved(
    a: Array,
    b: Array,
    mode: str,
    axes: Sequence[int],
    dtype: np.dtype,
    method: str,
    device: str | None,
) -> Array:
    """Convolve along `axes`. Along any other, the sizes are equal or one of them is 1."""
    if not a.ndim:
        return _part(a.reshape(1), b.reshape(1), [range(1)], dtype, method, device).reshape(())[()]
    paired = [i for i in range(a.ndim) if i not in axes and a.shape[i] != 1 != b.shape[i]]
    if any(a.shape[i] != b.shape[i] for i in paired):
        raise ValueError(f"incompatible shapes for in1 and in2: {a.shape} and {b.shape}")
    windows = _windows(a.shape, b.shape, mode, axes)
    windows = [range(a.shape[i]) if i in paired else each for i, each in enumerate(windows)]
    # A broadcast axis is a convolution with a size of 1, but a filter has only room for three.
    looped = [i for i, k in enumerate(b.shape) if i not in axes and k > 1] if a.ndim > 3 else paired
    if not looped:
        return _part(a, b, windows, dtype, method, device)
    result = calls.empty(tuple(map(len, windows)), dtype, a)
    each = [range(1) if i in looped else window for i, window in enumerate(windows)]
    for place in itertools.product(*(windows[i] for i in looped)):  # Each has a filter of its own.
        at = dict(zip(looped, place, strict=True))
        part = _part(_sliced(a, at), _sliced(b, at), each, dtype, method, device)
        calls.assign(_sliced(result, at), part)
    return result


def _sliced(x: Array, at: dict[int, int]) -> Array:
    """Keep one index along some axes. An axis of size 1 is broadcast."""
    own = (
        slice(at[i], at[i] + 1) if i in at and n > 1 else slice(None) for i, n in enumerate(x.shape)
    )
    return x[tuple(own)]


def _part(
    a: Array, b: Array, windows: Sequence[range], dtype: np.dtype, method: str, device: str | None,
    border: str = "zeros", fill: complex = 0,
) -> Array:  # fmt: skip
    """Return part of the full convolution, where `a` lives. The smaller array is the filter."""
    if swaps := math.prod(b.shape) > math.prod(a.shape) and border == "zeros" and not fill:
        a, b = move(b, discovery.home(b, "in2"), discovery.home(a, "in1"), a), a
    padding = tuple(
        (k - 1 - window.start, window.stop - n)
        for n, k, window in zip(a.shape, b.shape, windows, strict=True)
    )

    def real(x: Array, weights: np.ndarray, outside: float, result: Any, out: Array) -> Array:
        only = Pass(tuple(range(x.ndim)), weights.shape, padding, border, weights.tobytes())
        settings = Settings(result, float(outside), truncates=True, method=method)
        return calls.run(x, [only], settings, device)

    weights = np.flip(calls.on_host("in2", b))
    # A NaN or an Inf in the filter turns the border's zeros into NaNs. Only an `in2` with several
    # axes is allowed to do so, as in SciPy.
    if method == "fft" or not (swaps or a.ndim == 1) or np.isfinite(weights).all():
        return calls.with_complex(real, a, weights, fill, dtype)
    # An infinite weight leaves its sign behind, since a zero would make a NaN of an Inf in `a`.
    finite = np.nan_to_num(weights, posinf=1, neginf=-1)
    result = calls.with_complex(real, a, finite, fill, dtype)
    return calls.assign(result, _with_non_finite_terms(result, a, weights, padding))


def _with_non_finite_terms(
    sums: Array, x: Array, weights: np.ndarray, padding: Sequence[tuple[int, int]]
) -> np.ndarray:
    """Add the products of each non-finite weight to the outputs where it lies inside `x`."""
    sums, x = to_host(sums).copy(), to_host(x)
    for tap in np.argwhere(~np.isfinite(weights)):
        shifts = np.array(padding)[:, 0] - tap
        starts = np.maximum(shifts, 0)
        stops = np.maximum(np.minimum(shifts + x.shape, sums.shape), starts)
        outputs = tuple(map(slice, starts, stops))
        inputs = tuple(map(slice, starts - shifts, stops - shifts))
        with np.errstate(invalid="ignore"):
            sums[outputs] = sums[outputs] + weights[tuple(tap)] * x[inputs]
    return sums
