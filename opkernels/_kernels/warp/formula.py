"""This module defines a warp once, as a formula for the reference and for every kernel to trace.

A pixel's centre has integer coordinates, as in OpenCV.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core.expressions import FLOAT, INT, Number, fma, polynomial, reciprocal, rounded
from opkernels._core.integers import ceil_div
from opkernels._kernels.pixels import pixel
from opkernels._kernels.warp.problem import Build

_FAR = float(1 << 21)  # Coordinates are clipped to this many pixels from the origin.
_SHARPNESS = -0.75  # the coefficient of OpenCV's cubic filter
_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_BIAS, _BIAS_BITS = float(1 << 23), 0x4B000000  # A small integer in these bits adds itself to it.
_ROUNDER, _ROUNDER_BITS = 1.5 * _BIAS, 0x4B400000  # A sum with this is a whole number.
_OVERRUN = 7  # Inside, a kernel loads whole words, which may end this many bytes from its samples.


class Place(NamedTuple):
    """A place on one axis is a whole number and a fraction, in float32. NaN is nowhere."""

    whole: Number
    fraction: Number


class Inputs(NamedTuple):
    """`point` is the result pixel's y and x in float32, or with a map, the source's."""

    point: Sequence[Number]
    matrix: Sequence[Number]  # a row of the table
    size: tuple[Number, Number]  # of the source
    fills: Sequence[Number]
    gains: Sequence[Number]
    offsets: Sequence[Number]


def locate(build: Build, given: Inputs) -> list[Place]:
    """Return the places of y and x. For the nearest pixel, each is already rounded."""
    y, x = given.point
    places, nearest = [], build.method == "nearest"
    for point, start in ((y, 3), (x, 0)):
        if build.is_mapped:
            near = np.rint(point) if nearest else np.floor(point)
            places.append(Place(near, point - near))
            continue
        high, low = _row(given, start), _row(given, start + 9)
        if build.coordinates == "affine":
            biased = high + _ROUNDER
            near = biased - _ROUNDER if nearest else np.floor(high)
            rest = (high - near) + low
        else:
            w_high, w_low = _row(given, 6), _row(given, 15)
            inverse = _signed_reciprocal(w_high + w_low)
            near = (biased := fma(high + low, inverse, _ROUNDER)) - _ROUNDER
            rest = (fma(-near, w_high, high) + fma(-near, w_low, low)) * inverse
        # The sum with `biased` rounds only once, and a half to even.
        places.append(Place((biased + rest) - _ROUNDER, rest) if nearest else _carried(near, rest))
    return places


def _row(given: Inputs, start: int) -> Number:
    (a, b, c), (y, x) = given.matrix[start : start + 3], given.point
    return fma(a, x, fma(b, y, c))


def _carried(near: Number, rest: Number) -> Place:
    carry = np.floor(rest)
    return Place(near + carry, rest - carry)


def _signed_reciprocal(w: Number) -> Number:
    size = reciprocal(abs(w))
    return np.where((abs(w) > 1e-30) & (abs(w) < 1e30), np.where(w < 0, -size, size), np.nan)


def _everywhere(tests: Sequence[Number]) -> Number:
    return functools.reduce(operator.and_, tests)


def is_inside(build: Build, given: Inputs, places: Sequence[Place], spare: int = 0) -> Number:
    """Return whether every tap is in the source, with room for whole words on either side."""
    c, taps = build.conversion, _TAPS[build.method]
    room = max(ceil_div(_OVERRUN, p.step * c.dtype.itemsize) << p.x_shift for p in c.src.planes)
    margins, tests = (spare, spare + room + 2 * c.has_neighbours), []
    for place, length, margin in zip(places, given.size, margins, strict=True):
        end = (length - margin - taps[-1]).astype(FLOAT)
        tests += [place.whole >= margin - taps[0], place.whole < end]
    return _everywhere(tests)


def is_deep_inside(build: Build, given: Inputs, places: Sequence[Place]) -> Number:
    """Return whether a point is inside, and so is each line to another point that passes this.

    A spare pixel allows for rounding, provided that the low parts are small. A line must keep away
    from a perspective's horizon.
    """
    sizes, w = given._replace(matrix=list(map(abs, given.matrix))), _row(given, 6)
    tests = _row(sizes, 9) + _row(sizes, 12) < w * 1024, _row(sizes, 6) < w * 1024
    return _everywhere([is_inside(build, given, places, 1), *tests])


def is_near(build: Build, given: Inputs, places: Sequence[Place]) -> Number:
    """Return whether the result depends on the source at all."""
    taps, tests = _TAPS[build.method], [place.fraction == place.fraction for place in places]
    if build.border in ("constant", "transparent"):
        for place, length in zip(places, given.size, strict=True):
            tests += [place.whole >= -taps[-1], place.whole < (length - taps[0]).astype(FLOAT)]
    return _everywhere(tests)


def filled(build: Build, given: Inputs) -> list[Number]:
    return _normalised(build, given, given.fills)


def inside(
    build: Build, given: Inputs, places: Sequence[Place], fetch: pixel.Fetch
) -> list[Number]:
    """Return the result's channels, in float32, if `is_inside` holds."""
    y, x = (_integer(place.whole) for place in places)
    floats = build.conversion.dtype.kind == "f"

    def tap(down: int, across: int) -> list[Number]:
        colour = pixel.colour(build.conversion, fetch, given.size, y + down, x + across)
        return colour if floats else [_biased(channel) for channel in colour]

    return _normalised(build, given, _interpolated(build, places, tap, 0.0 if floats else _BIAS))


def anywhere(
    build: Build, given: Inputs, places: Sequence[Place], fetch: pixel.Fetch
) -> list[Number]:
    """Return the result's channels, in float32, wherever the places are."""
    near = is_near(build, given, places)
    y, x = (np.clip(np.where(near, place.whole, 0.0), -_FAR, _FAR).astype(INT) for place in places)
    height, width = given.size

    def tap(down: int, across: int) -> list[Number]:
        row, column = (
            _folded(build.border, y + down, height),
            _folded(build.border, x + across, width),
        )
        colour = map(_as_float, pixel.colour(build.conversion, fetch, given.size, row, column))
        if build.border not in ("constant", "transparent"):
            return list(colour)
        exists = (row == y + down) & (column == x + across)
        return [np.where(exists, *pair) for pair in zip(colour, given.fills, strict=True)]

    pairs = zip(_interpolated(build, places, tap, 0.0), given.fills, strict=True)
    return _normalised(build, given, [np.where(near, *pair) for pair in pairs])


def _integer(whole: Number) -> Number:
    """Convert a whole number. If a sum with `_ROUNDER` made it, that sum's bits are quicker."""
    if whole.op == "subtract" and whole.operands[1].setting == _ROUNDER:
        return whole.operands[0].view(INT) - _ROUNDER_BITS
    return whole.astype(INT)


def _as_float(x: Number) -> Number:
    return x.astype(FLOAT) if hasattr(x, "astype") else float(x)


def _biased(x: Number) -> Number:
    """Return x + 2²³ in float32, which is quicker than a conversion."""
    return x + _BIAS if isinstance(x, int) else (x | _BIAS_BITS).view(FLOAT)


def _folded(border: str, i: Number, length: Number) -> Number:
    """Return the pixel that stands for `i`. A border that fills gets the nearest one."""
    if border in ("wrap", "reflect", "reflect_101"):
        period = {"wrap": length, "reflect": length * 2}.get(border, np.maximum(length * 2 - 2, 1))
        i = i - rounded(i.astype(FLOAT), reciprocal(period.astype(FLOAT))) * period
        i = np.where(i < 0, i + period, i)
        if border != "wrap":
            i = np.minimum(i, period - int(border == "reflect") - i)
    return np.clip(i, 0, length - 1)


def _interpolated(
    build: Build, places: Sequence[Place], tap: Callable[[int, int], list[Number]], bias: float
) -> list[Number]:
    """Interpolate along the rows, and then down. The taps are too large by `bias`."""
    taps, floats = _TAPS[build.method], build.conversion.dtype.kind == "f"

    def along(place: Place, values: Sequence[Number], bias: float) -> Number:
        own, t = values[taps.index(0)], place.fraction
        total = own - bias if bias else own
        if build.method == "nearest":
            return total
        weights = [t] if build.method == "linear" else _cubic_weights(t)
        others = (value for offset, value in zip(taps, values, strict=True) if offset)
        for weight, other in zip(weights, others, strict=True):
            total = fma(weight, other - own, total)
        # On a pixel's centre, a NaN or an infinity beside it does not count.
        return np.where(t == 0, own, total) if floats else total

    rows = [
        [
            along(places[1], channel, bias)
            for channel in zip(*(tap(i, j) for j in taps), strict=True)
        ]
        for i in taps
    ]
    results = [along(places[0], channel, 0.0) for channel in zip(*rows, strict=True)]
    if build.normalises and build.method == "cubic" and not floats:
        return [np.clip(x, 0, float(np.iinfo(build.conversion.dtype).max)) for x in results]
    return results


def _cubic_weights(t: Number) -> list[Number]:
    """Return the weights of the taps at -1, 1 and 2. That at 0 has the rest."""
    a = _SHARPNESS
    factors = (a, -2 * a, a), (-a - 2, 2 * a + 3, -a), (-a, a, 0.0)
    return [polynomial(t, each) * t for each in factors]


def _normalised(build: Build, given: Inputs, values: Sequence[Number]) -> list[Number]:
    return list(map(fma, values, given.gains, given.offsets) if build.normalises else values)
