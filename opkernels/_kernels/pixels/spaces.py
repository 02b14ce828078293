"""These formulas convert between RGB and the nonlinear models, with OpenCV's scales.

Each takes and returns a list of channels, which are int32 for a uint8 image and else float32. The
caller saturates integers. They are built on additions and multiplications alone, so every device
gives the same bytes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core.expressions import (
    FLOAT,
    INT,
    Number,
    dot,
    fma,
    polynomial,
    reciprocal,
    rounded,
)
from opkernels._kernels.pixels.matrix import RGB_TO_XYZ, XYZ_TO_RGB

Channels = Sequence[Number]
_EPSILON = float(np.finfo(np.float32).eps)
_ONE_BITS = (127 - 0.045) * 2**23  # These are the bits of 1, less a guess's mean error.
_TINY = 1e-30  # This divisor stands for 0.
_WHITE = 0.950456, 1.0, 1.088754  # D65, as X, Y and Z
_WHITE_U, _WHITE_V = (n / (_WHITE[0] + 15 + 3 * _WHITE[2]) for n in (4 * _WHITE[0], 9))
_KNEE, _SLOPE = (6 / 29) ** 3, 841 / 108  # CIE's cube root is a line below the knee.
# Oklab's matrices are Björn Ottosson's: linear sRGB to cone responses, and their cube roots to Lab.
_TO_CONES = (
    (0.4122214708, 0.5363325363, 0.0514459929),
    (0.2119034982, 0.6806995451, 0.1073969566),
    (0.0883024619, 0.2817188376, 0.6299787005),
)
_TO_OKLAB = (
    (0.2104542553, 0.7936177850, -0.0040720468),
    (1.9779984951, -2.4285922050, 0.4505937099),
    (0.0259040371, 0.7827717662, -0.8086757660),
)
_FROM_OKLAB = (
    (1.0, 0.3963377774, 0.2158037573),
    (1.0, -0.1055613458, -0.0638541728),
    (1.0, -0.0894841775, -1.2914855480),
)
_FROM_CONES = (
    (4.0767416621, -3.3077115913, 0.2309699292),
    (-1.2684380046, 2.6097574011, -0.3413193965),
    (-0.0041960863, -0.7034186147, 1.7076147010),
)


class _Arithmetic(NamedTuple):
    tolerance: float  # of a power, relative to it
    inverse: Callable[[Number], Number]

    def power(self, x: Number, p: int, q: int) -> Number:
        """Return x ** (p / q) for a positive x.

        A float's bits are nearly its logarithm, which gives a guess r at x ** (-1 / q). With the
        error e = 1 - x r^q, the power is x^a r^b (1 - e)^(-b/q). A series gives the last factor.
        """
        r = fma(x.view(INT).astype(FLOAT), -1 / q, (1 + 1 / q) * _ONE_BITS).astype(INT).view(FLOAT)
        a, b = -(-p // q), -p % q
        near = x * _whole_power(r, b)
        error, series = fma(-near, _whole_power(r, q - b), 1.0), [1.0]
        while (0.03 * (q + 1)) ** len(series) > self.tolerance:
            series.insert(0, series[0] * (1 + (b / q - 1) / len(series)))
        return polynomial(error, series) * (near * _whole_power(x, a - 1) if a > 1 else near)


def _whole_power(x: Number, n: int) -> Number:
    return x if n == 1 else _whole_power(x, n // 2) * _whole_power(x, n - n // 2)


_FOR_BYTES, _FOR_FLOATS = _Arithmetic(1.1e-3, reciprocal), _Arithmetic(2e-7, lambda x: 1 / x)


def _product(matrix: Sequence[Sequence[float]], channels: Channels) -> list[Number]:
    return [dot(row, channels) for row in matrix]


def _largest(channels: Channels) -> Number:
    return functools.reduce(np.maximum, channels)


def _least(channels: Channels) -> Number:
    return functools.reduce(np.minimum, channels)


# Hue


def _sextants(rgb: Channels, top: Number, spread: Number) -> Number:
    """Return the hue from -1 to 5, times `spread`."""
    r, g, b = rgb
    return np.where(top == r, g - b, np.where(top == g, b - r + spread * 2, r - g + spread * 4))


def _degrees(m: _Arithmetic, rgb: Channels, top: Number, spread: Number) -> Number:
    hue = _sextants(rgb, top, spread) * (m.inverse(np.maximum(spread, _TINY)) * 60)
    return np.where(hue < 0, hue + 360, hue)


def _to_hsv(m: _Arithmetic, rgb: Channels) -> Channels:
    top = _largest(rgb)
    spread = top - _least(rgb)
    return _degrees(m, rgb, top, spread), spread * m.inverse(np.maximum(abs(top), _TINY)), top


def _bytes_with_hue(turn: int, rgb: Channels, lightness: bool) -> Channels:
    """Return HSV or HLS. OpenCV's HSV multiplies by reciprocals that have 12 fractional bits."""

    def scaled(x: Number, scale: float, divisor: Number) -> Number:
        # Where the divisor is 0 so is x, and then any factor will do.
        return (x * rounded(reciprocal(divisor.astype(FLOAT)), scale * 4096) + 2048) >> 12

    top, bottom = _largest(rgb), _least(rgb)
    spread, both = top - bottom, top + bottom
    sextants = _sextants(rgb, top, spread)
    hue = scaled(sextants, turn / 6, spread)
    if lightness:
        saturation = scaled(spread, 255, np.minimum(both, 510 - both))
        return np.where(sextants < 0, hue + turn, hue), (both + 1) >> 1, saturation
    return np.where(hue < 0, hue + turn, hue), scaled(spread, 255, top), top


def _to_hls(m: _Arithmetic, rgb: Channels) -> Channels:
    top, bottom = _largest(rgb), _least(rgb)
    spread, both = top - bottom, top + bottom
    coloured = spread > _EPSILON
    saturation = spread * m.inverse(np.where(both < 1, both, (2 - top) - bottom))
    hue = _degrees(m, rgb, top, spread)
    return np.where(coloured, hue, 0.0), both * 0.5, np.where(coloured, saturation, 0.0)


def _coloured(degrees: Number, least: Number, spread: Number) -> list[Number]:
    """Return R, G and B of this hue."""
    hue = fma(np.floor(degrees * (1 / 360)), -360.0, degrees)
    ramps = (-1.0, 180, 1), (2.0, 120, -1), (2.0, 240, -1)
    shares = (np.clip(fma(abs(hue - at), sign / 60, start), 0, 1) for start, at, sign in ramps)
    return [fma(share, spread, least) for share in shares]


def _from_hsv(m: _Arithmetic, hsv: Channels) -> Channels:
    hue, saturation, value = hsv
    return _coloured(hue, fma(-value, saturation, value), value * saturation)


def _from_hls(m: _Arithmetic, hls: Channels) -> Channels:
    hue, lightness, saturation = hls
    half = np.minimum(lightness, 1 - lightness) * saturation
    return _coloured(hue, lightness - half, half + half)


# Perceptual spaces, from and to linear RGB


def _linear(m: _Arithmetic, x: Number) -> Number:
    curve = m.power(fma(x, 1 / 1.055, 0.055 / 1.055), 12, 5)
    return np.where(x > 0.04045, curve, x * (1 / 12.92))


def _with_gamma(m: _Arithmetic, x: Number) -> Number:
    return np.where(x > 0.0031308, fma(m.power(m.power(x, 1, 3), 5, 4), 1.055, -0.055), x * 12.92)


def _cie_root(m: _Arithmetic, x: Number) -> Number:
    return np.where(x > _KNEE, m.power(x, 1, 3), fma(x, _SLOPE, 16 / 116))


def _cie_cube(x: Number) -> Number:
    return np.where(x > 6 / 29, x * x * x, (x - 16 / 116) * (1 / _SLOPE))


def _lightness(root: Number) -> Number:
    return (root - 16 / 116) * 116


def _to_lab(m: _Arithmetic, rgb: Channels) -> Channels:
    relative = [[w / white for w in row] for row, white in zip(RGB_TO_XYZ, _WHITE, strict=True)]
    x, y, z = (_cie_root(m, each) for each in _product(relative, rgb))
    return _lightness(y), (x - y) * 500, (y - z) * 200


def _from_lab(m: _Arithmetic, lab: Channels) -> Channels:
    y = fma(lab[0], 1 / 116, 16 / 116)
    roots = fma(lab[1], 1 / 500, y), y, fma(lab[2], -1 / 200, y)
    absolute = [[w * white for w, white in zip(row, _WHITE, strict=True)] for row in XYZ_TO_RGB]
    return _product(absolute, list(map(_cie_cube, roots)))


def _to_luv(m: _Arithmetic, rgb: Channels) -> Channels:
    x, y, z = _product(RGB_TO_XYZ, rgb)
    lightness = _lightness(_cie_root(m, y))
    share = m.inverse(np.maximum(dot((1, 15, 3), (x, y, z)), _TINY))
    u, v = fma(x * 52, share, -13 * _WHITE_U), fma(y * 117, share, -13 * _WHITE_V)
    return lightness, lightness * u, lightness * v


def _from_luv(m: _Arithmetic, luv: Channels) -> Channels:
    lightness = luv[0]
    y = _cie_cube(fma(lightness, 1 / 116, 16 / 116))
    u, v = fma(lightness, 13 * _WHITE_U, luv[1]), fma(lightness, 13 * _WHITE_V, luv[2])
    scale = y * m.inverse(np.maximum(abs(v), _EPSILON)) * 0.25
    scale = np.where(v < 0, -scale, scale)
    return _product(XYZ_TO_RGB, (u * 9 * scale, y, dot((156, -3, -20), (lightness, u, v)) * scale))


def _to_oklab(m: _Arithmetic, rgb: Channels) -> Channels:
    def root(x: Number) -> Number:
        size = m.power(abs(x), 1, 3)
        return np.where(x > 0, size, np.where(x < 0, -size, 0.0))

    return _product(_TO_OKLAB, list(map(root, _product(_TO_CONES, rgb))))


def _from_oklab(m: _Arithmetic, lab: Channels) -> Channels:
    return _product(_FROM_CONES, [x * x * x for x in _product(_FROM_OKLAB, lab)])


class Space(NamedTuple):
    """A space has its two formulas on floats. A byte holds `float * scale + offset`."""

    encode: Callable[[_Arithmetic, Channels], Channels]
    decode: Callable[[_Arithmetic, Channels], Channels]
    scales: tuple[float, float, float]
    offsets: tuple[float, float, float] = (0, 0, 0)
    gamma: bool = False  # whether the formulas take linear RGB, which sRGB must be turned into
    top: float | None = None  # if given, the value that RGB is clipped to, besides 0


_LAB = Space(_to_lab, _from_lab, (2.55, 1, 1), (0, 128, 128), gamma=True, top=1)
_LUV = Space(
    _to_luv, _from_luv, (2.55, 255 / 354, 255 / 262), (0, 134 * 255 / 354, 140 * 255 / 262),
    gamma=True, top=1,
)  # fmt: skip
SPACES = {
    "HSV": Space(_to_hsv, _from_hsv, (180 / 360, 255, 255)),
    "HLS": Space(_to_hls, _from_hls, (180 / 360, 255, 255)),
    "HSV_FULL": Space(_to_hsv, _from_hsv, (256 / 360, 255, 255)),
    # OpenCV encodes a full turn as 255 with IPP, and as 256 without. This is within 1 of both.
    "HLS_FULL": Space(_to_hls, _from_hls, (255 / 360, 255, 255)),
    "LAB": _LAB,
    "LUV": _LUV,
    "LINEAR_LAB": _LAB._replace(gamma=False),
    "LINEAR_LUV": _LUV._replace(gamma=False),
    "OKLAB": Space(_to_oklab, _from_oklab, (255, 255, 255), (0, 128, 128), gamma=True),
}


def from_rgb(model: str, rgb: Channels) -> Channels:
    space, floats = SPACES[model], rgb[0].dtype == FLOAT
    if not floats and space.encode in (_to_hsv, _to_hls):
        return _bytes_with_hue(round(space.scales[0] * 360), rgb, space.encode is _to_hls)
    m = _FOR_FLOATS if floats else _FOR_BYTES
    values = rgb if floats else [_as_float(x, 255) for x in rgb]
    if floats and space.top:
        values = [np.clip(x, 0, space.top) for x in values]
    results = space.encode(m, [_linear(m, x) for x in values] if space.gamma else values)
    if floats:
        return _nan_unless_finite(rgb, results)
    return list(map(_as_byte, results, space.scales, space.offsets))


def to_rgb(model: str, channels: Channels) -> Channels:
    space, floats = SPACES[model], channels[0].dtype == FLOAT
    m, values = _FOR_FLOATS if floats else _FOR_BYTES, channels
    if not floats:  # A full turn of hue is always 255 when OpenCV decodes.
        scales = (255 / 360, *space.scales[1:]) if model.endswith("_FULL") else space.scales
        values = list(map(_as_float, channels, scales, space.offsets))
    rgb = space.decode(m, values)
    if space.gamma or space.top:
        rgb = [np.clip(x, 0, space.top) if space.top else np.maximum(x, 0) for x in rgb]
    rgb = [_with_gamma(m, x) for x in rgb] if space.gamma else rgb
    return _nan_unless_finite(channels, rgb) if floats else [_as_byte(x, 255) for x in rgb]


def _as_float(x: Number, scale: float, offset: float = 0) -> Number:
    # A compiler may fuse a plain product with a later sum, but never an fma.
    return fma(x.astype(FLOAT), 1 / scale, -offset / scale)


def _as_byte(x: Number, scale: float, offset: float = 0) -> Number:
    return rounded(fma(x, scale, offset)) if offset % 1 else rounded(x, scale, int(offset))


def _nan_unless_finite(inputs: Channels, results: Channels) -> Channels:
    """Comparisons and clipping would otherwise turn a NaN into a plausible colour."""
    a, b, c = inputs
    zero = fma(a, 0.0, fma(b, 0.0, c - c))
    return [x + zero for x in results]


# Bit fields, and premultiplied alpha


def packed_bits(green_bits: int, rgb: Channels, alpha: Number = None) -> Channels:
    """Return the low and the high byte of BGR565 or BGR555."""
    r, g, b = rgb
    word = b >> 3 | g >> 8 - green_bits << 5 | r >> 3 << 5 + green_bits
    if alpha is not None and green_bits == 5:
        word = word | np.minimum(alpha, 1) << 15
    return word & 255, word >> 8


def unpacked_bits(green_bits: int, low: Number, high: Number) -> Channels:
    """Return R, G, B and A. As in OpenCV, the missing low bits are zeros."""
    word = low | high << 8
    green = (word >> 5 & (1 << green_bits) - 1) << 8 - green_bits
    alpha = (high >> 7) * 255 if green_bits == 5 else 255
    return (word >> 5 + green_bits & 31) << 3, green, (low & 31) << 3, alpha


def premultiplied(x: Number, alpha: Number) -> Number:
    """Return x * alpha / 255, rounded to nearest, without leaving 16 bits."""
    product = x * alpha + 128
    return (product + (product >> 8)) >> 8


def unpremultiplied(x: Number, alpha: Number) -> Number:
    """Return (x * 255 + alpha // 2) // alpha, or 0 where alpha is 0."""
    numerator = (x * 255 + (alpha >> 1)).astype(FLOAT) + 0.5
    inverse = np.where(alpha > 0, reciprocal(np.maximum(alpha, 1).astype(FLOAT)), 0.0)
    return rounded(fma(numerator, inverse, -0.5))
