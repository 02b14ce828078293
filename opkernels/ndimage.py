"""These are the linear filters of `scipy.ndimage`, with its arguments, results and exceptions.

Each also takes CuPy, PyOpenCL and PyTorch arrays, and a `device`. It runs there, or by default on
the device that holds `input`. The result is the same kind of array as `input`.

>>> import numpy as np
>>> uniform_filter(np.float32([[0, 0, 9, 0]]), (1, 3))
array([[0., 3., 3., 3.]], dtype=float32)
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkernels._core.entries import entry, warn_caller
from opkernels._core.integers import whole
from opkernels._core.tensor import Array, Shape
from opkernels._kernels.filter import Pass, Settings, calls
from opkernels._runtime import interop

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "sobel", "uniform_filter", "uniform_filter1d",
]  # fmt: skip

_BORDERS = {
    "reflect": "symmetric", "mirror": "reflect", "nearest": "replicate", "wrap": "circular",
    "constant": "zeros", "grid-mirror": "symmetric", "grid-wrap": "circular",
    "grid-constant": "zeros",
}  # fmt: skip
_MAX_TAPS = 1 << 26
_Each = Any  # One value, or one for each axis.


@entry
def correlate(
    input: Array, weights: Array, output: Any = None, mode: str = "reflect", cval: complex = 0.0,
    origin: _Each = 0, *, axes: _Each = None, device: str | None = None,
) -> Array:  # fmt: skip
    """Correlate with `weights`, which has an axis for each of `axes`, by default all.

    output: an array to fill, or the result's dtype. Integers are truncated, and wrap round.
    mode: what lies before a b c. "reflect" gives b a, "mirror" c b, "nearest" a a, "wrap" b c, and
        "constant" gives `cval`.
    origin: how far the window is moved towards lower indices.

    >>> correlate([[1, 2, 3]], [[1, 10]], mode="constant")
    array([[10, 21, 32]])
    """
    return _dense(input, weights, output, mode, cval, origin, axes, device, flips=False)


@entry
def convolve(
    input: Array, weights: Array, output: Any = None, mode: str = "reflect", cval: complex = 0.0,
    origin: _Each = 0, *, axes: _Each = None, device: str | None = None,
) -> Array:  # fmt: skip
    """Convolve, which is `correlate` with the weights flipped.

    >>> convolve([[1, 2, 3]], [[1, 10]], mode="constant")
    array([[12, 23, 30]])
    """
    return _dense(input, weights, output, mode, cval, origin, axes, device, flips=True)


@entry
def correlate1d(
    input: Array, weights: Array, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Correlate along one axis.

    >>> correlate1d([[2, 5]], [1, 1, 1], axis=0, mode="mirror")
    array([[ 6, 15]])
    """
    return _along(
        input, calls.on_host("weights", weights).conj(), axis, output, mode, cval, origin, device
    )


@entry
def convolve1d(
    input: Array, weights: Array, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Convolve along one axis.

    >>> convolve1d([1, 2, 3], [1, 10], mode="constant")
    array([12, 23, 30])
    """
    flipped = np.flip(calls.on_host("weights", weights))
    return _along(input, flipped, axis, output, mode, cval, _flipped(origin, flipped.size), device)


@entry
def gaussian_filter(
    input: Array, sigma: _Each, order: _Each = 0, output: Any = None, mode: _Each = "reflect",
    cval: complex = 0.0, truncate: float = 4.0, *, radius: _Each = None, axes: _Each = None,
    device: str | None = None,
) -> Array:  # fmt: skip
    """Blur with a Gaussian, or with its derivative of this `order`, along each of `axes`.

    The weights reach `radius` pixels from the centre, by default `truncate` times `sigma`.

    >>> gaussian_filter([0.0, 1.0, 0.0], 0.5).round(2)
    array([0.11, 0.79, 0.11])
    """

    def passes(ndim: int, _: Any) -> list[Pass]:
        own = _axes(axes, ndim)
        each = zip(
            own, *(_for_each(v, len(own)) for v in (sigma, order, mode, radius)), strict=True
        )
        return [
            _line(axis, _gaussian(s, n, truncate, reach), border)
            for axis, s, n, border, reach in each
            if s > 1e-15
        ]

    return _filtered(input, passes, None, output, cval, device)


@entry
def gaussian_filter1d(
    input: Array, sigma: float, axis: int = -1, order: int = 0, output: Any = None,
    mode: str = "reflect", cval: complex = 0.0, truncate: float = 4.0, *, radius: int | None = None,
    device: str | None = None,
) -> Array:  # fmt: skip
    """Blur with a Gaussian along one axis.

    >>> gaussian_filter1d([0.0, 1.0, 0.0], 0.5).round(2)
    array([0.11, 0.79, 0.11])
    """
    return _along(
        input, _gaussian(sigma, order, truncate, radius), axis, output, mode, cval, 0, device
    )


@entry
def uniform_filter(
    input: Array, size: _Each = 3, output: Any = None, mode: _Each = "reflect", cval: complex = 0.0,
    origin: _Each = 0, *, axes: _Each = None, device: str | None = None,
) -> Array:  # fmt: skip
    """Take the mean of a box. One huge value, or a NaN, reaches only the boxes that hold it.

    >>> uniform_filter([1.0, 1e30, 1.0, 1.0, 1.0], 3)[3:]
    array([1., 1.])
    """

    def passes(ndim: int, _: Any) -> list[Pass]:
        own = _axes(axes, ndim)
        each = zip(own, *(_for_each(v, len(own)) for v in (size, mode, origin)), strict=True)
        return [_box(axis, int(n), border, at) for axis, n, border, at in each if n > 1]

    return _filtered(input, passes, None, output, cval, device)


@entry
def uniform_filter1d(
    input: Array, size: int, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0, *, device: str | None = None,
) -> Array:  # fmt: skip
    """Take the mean of `size` neighbours along one axis.

    >>> uniform_filter1d([0.0, 3.0, 0.0, 0.0], 3)
    array([1., 1., 1., 0.])
    """
    if size < 1:
        raise RuntimeError(f"incorrect filter size: it must be at least 1, not {size}")
    return _filtered(
        input,
        lambda ndim, _: [_box(_axis(axis, ndim), size, mode, origin)],
        None,
        output,
        cval,
        device,
    )


@entry
def sobel(
    input: Array, axis: int = -1, output: Any = None, mode: _Each = "reflect", cval: complex = 0.0,
    *, device: str | None = None,
) -> Array:  # fmt: skip
    """Take the difference along `axis`, and smooth along all the others.

    >>> sobel([[0, 1, 4], [0, 1, 4]])
    array([[ 4, 16, 12],
           [ 4, 16, 12]])
    """

    def passes(ndim: int, _: Any) -> list[Pass]:
        first, modes = _axis(axis, ndim), _for_each(mode, ndim)
        others = (_line(i, np.array([1.0, 2, 1]), modes[i]) for i in range(ndim) if i != first)
        return [_line(first, np.array([-1.0, 0, 1]), modes[first]), *others]

    return _filtered(input, passes, None, output, cval, device)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"{__name__} has no {name!r}: take what it lacks from scipy.ndimage")


def _dense(
    input: Array, given: Array, output: Any, mode: str, cval: complex, origin: _Each, axes: _Each,
    device: str | None, flips: bool,
) -> Array:  # fmt: skip
    weights = calls.on_host("weights", given)

    def passes(ndim: int, part: np.ndarray) -> list[Pass]:
        own = _axes(axes, ndim)
        if (count := np.count_nonzero(part.shape)) != len(own) or not part.size:
            raise RuntimeError(f"weights.ndim ({count}) must match len(axes) ({len(own)})")
        if not isinstance(mode, str) and np.iterable(mode):
            raise RuntimeError("A sequence of modes is not supported")
        # As in SciPy, the origins follow the order of `axes`, and the weights that of the array's.
        origins = _for_each(origin, len(own))
        origins = (
            [at for _, at in sorted(zip(own, origins, strict=True))] if len(own) < ndim else origins
        )
        origins = list(map(_flipped, origins, part.shape)) if flips else origins
        if not own:
            return [Pass((0,), (1,), ((0, 0),), _border(mode), part.tobytes())]
        padding = tuple(map(_padding, part.shape, origins))
        return [Pass(tuple(sorted(own)), part.shape, padding, _border(mode), part.tobytes())]

    weights = np.flip(weights) if flips else weights.conj()
    return _filtered(input, passes, weights, output, cval, device, skips_zeros=True)


def _along(
    input: Array, weights: np.ndarray, axis: int, output: Any, mode: str, cval: complex,
    origin: int, device: str | None,
) -> Array:  # fmt: skip
    def passes(ndim: int, part: np.ndarray) -> list[Pass]:
        if part.ndim != 1 or not part.size:
            raise RuntimeError(f"no filter weights given in one axis: their shape is {part.shape}")
        return [_line(_axis(axis, ndim), part, mode, origin)]

    return _filtered(input, passes, weights, output, cval, device)


def _filtered(
    input: Array, passes: Callable[[int, Any], list[Pass]], weights: Any, output: Any,
    cval: complex, device: str | None, skips_zeros: bool = False,
) -> Array:  # fmt: skip
    """Run `passes(ndim, part)`, for the real and then any imaginary part of the weights."""

    def real(x: Array, part: Any, fill: float, dtype: Any, out: Array) -> Array:
        own = passes(x.ndim, part)
        fill = float(fill) if any(each.border == "zeros" for each in own) else 0.0
        on_cpu = device in ("cpu", "reference") or (device is None and isinstance(x, np.ndarray))
        settings = Settings(dtype, fill, truncates=True, skips_zeros=skips_zeros, is_wide=on_cpu)
        return calls.run(x, own, settings, device, out)

    with interop.current_stream(input, output):
        x = calls.as_array("input", input)
        if np.iscomplexobj(cval) and x.dtype.kind != "c":
            kind = ValueError if np.iscomplexobj(weights) else TypeError
            raise kind("Cannot provide a complex-valued cval when the input is real.")
        dtype, out = _output(output, x, x.dtype.kind == "c" or np.iscomplexobj(weights))
        result = calls.with_complex(real, x, weights, cval, dtype, out)
        return calls.exported(result, input) if out is None else output


def _output(output: Any, x: Array, is_complex: bool) -> tuple[np.dtype, Array]:
    """Return the result's dtype, and the array to fill or None."""
    if output is None:
        return np.promote_types(x.dtype, np.complex64) if is_complex else x.dtype, None
    out = (
        interop.view(output, "output")
        if hasattr(output, "strides") or interop.any_foreign(output)
        else None
    )
    out = None if isinstance(output, type) else out
    dtype = np.dtype(output) if out is None else out.dtype
    if is_complex and dtype.kind != "c":
        if out is not None or isinstance(output, str):
            raise RuntimeError(f"output must have complex dtype, not {dtype}")
        warn_caller("promoting specified output dtype to complex")
        dtype = np.promote_types(dtype, np.complex64)
    if isinstance(output, str) and dtype.kind not in "iufc":
        raise RuntimeError(f"output must have numeric dtype, not {dtype}")
    if out is not None and out.shape != x.shape:
        raise RuntimeError(f"output shape not correct: it must be {x.shape}, not {out.shape}")
    if out is not None:
        interop.note_written(output)
    return calls.checked_dtype("output", dtype), out


def _line(axis: int, weights: np.ndarray, mode: str, origin: int = 0) -> Pass:
    taps = len(weights)
    return Pass((axis,), (taps,), (_padding(taps, origin),), _border(mode), weights.tobytes())


def _box(axis: int, size: int, mode: str, origin: int) -> Pass:
    if (taps := whole("size", size, 1)) > _MAX_TAPS:
        raise ValueError(f"size must be at most {_MAX_TAPS}, not {taps}")
    return Pass((axis,), (taps,), (_padding(taps, origin),), _border(mode), divisor=taps)


def _gaussian(sigma: float, order: int, truncate: float, radius: int | None) -> np.ndarray:
    """Return the weights to correlate with. A derivative is the Gaussian times a polynomial."""
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or not 0 <= radius < _MAX_TAPS // 2:
        raise ValueError(
            f"Radius must be a nonnegative integer below {_MAX_TAPS // 2}, not {radius!r}"
        )
    if order < 0:
        raise ValueError(f"order must be non-negative, not {order}")
    variance, at = float(sigma) * float(sigma), np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / variance * at**2)
    if not order:
        return bell / bell.sum()
    factor = np.poly1d([1.0])
    for _ in range(order):
        factor = factor.deriv() + factor * np.poly1d([-1 / variance, 0])
    return (factor(at) * (bell / bell.sum()))[::-1]


def _flipped(origin: int, taps: int) -> int:
    return -origin - (taps % 2 == 0)


def _padding(taps: int, origin: int) -> tuple[int, int]:
    if not 0 <= (before := taps // 2 + operator.index(origin)) < taps:
        raise ValueError(f"Invalid origin; it moves the centre outside the window of {taps} pixels")
    return before, taps - 1 - before


def _border(mode: str) -> str:
    if not isinstance(mode, str) or mode not in _BORDERS:
        raise RuntimeError(
            f"boundary mode not supported: use one of {', '.join(_BORDERS)}, not {mode!r}"
        )
    return _BORDERS[mode]


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return int(axis) % ndim


def _axes(axes: _Each, ndim: int) -> Shape:
    given = range(ndim) if axes is None else axes if np.iterable(axes) else [axes]
    found = tuple(map(operator.index, given))
    if outside := [axis for axis in found if not -ndim <= axis < ndim]:
        raise ValueError(f"specified axis: {outside[0]} is out of range for {ndim} axes")
    if len(set(found := tuple(axis % ndim for axis in found))) < len(found):
        raise ValueError(f"axes must be unique, not {axes}")
    return found


def _for_each(value: _Each, count: int) -> Sequence[Any]:
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else list(value)
    if len(values) != count:
        raise RuntimeError(
            f"sequence argument must have length equal to input rank, {count}, not {len(values)}"
        )
    return values
