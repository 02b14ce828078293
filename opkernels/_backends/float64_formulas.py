"""These formulas take and give float32, and need float64 in between to keep all its digits.

They have no branch, loop or table, so they vectorise, and on CUDA they need no local memory.
"""

import math
from collections.abc import Callable

from opkernels._core.scalars import Scalar, clip, if_equal, if_less, polynomial, sqrt

_ROUNDER = 1.5 * 2.0**52
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041F  # its first 196 binary places
_PIECE = 28  # The product of a float32 and a number of this many bits is exact in float64.
_TURNS_PER_RADIAN = [
    (_TWO_OVER_PI >> _PIECE * (6 - i)) % 2**_PIECE / 2 ** (_PIECE * (i + 1) + 2) for i in range(7)
]


def _nearest(x: Scalar) -> Scalar:
    """Round a number below 2⁵¹ in size."""
    return (x + _ROUNDER) - _ROUNDER


def _sine(x: Scalar, phase: float) -> Scalar:
    """Return sin(x + 2π phase). Whole turns are dropped exactly, as by Payne and Hanek."""
    turns = x * 0 + phase
    for piece in _TURNS_PER_RADIAN:
        part = x * piece
        turns = turns + if_less(abs(part), 2.0**51, part - _nearest(part), 0)
    turns = turns - _nearest(turns)
    angle = if_less(0.25, abs(turns), if_less(turns, 0, -0.5, 0.5) - turns, turns) * math.tau
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    return angle * polynomial(angle * angle, series)


def sin(x: Scalar) -> Scalar:
    return if_equal(x, 0, x, _sine(x, 0))


def cos(x: Scalar) -> Scalar:
    return _sine(x, 0.25)


def atan(x: Scalar) -> Scalar:
    """Halve the angle twice, and sum its series."""
    x = clip(x, -1e30, 1e30)
    for _ in range(2):
        x = x / (sqrt(x * x + 1) + 1)
    return x * polynomial(x * x, [4 * (-1) ** k / (2 * k + 1) for k in range(10)])


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Divide by long division, in which each digit has `_PIECE` bits and each step is exact."""
    rest, size = abs(x), abs(y)
    inverse = 1 / size
    for place in reversed(range(10)):
        unit = 2.0 ** (_PIECE * place)
        rest = rest - _nearest(rest * (inverse * (1 / unit))) * (size * unit)
    rest = if_less(rest, 0, rest + size, rest)
    return if_less(abs(x), size, x, if_less(x, 0, -rest, rest))


def power_of_parts(mantissa: Scalar, exponent: Scalar, y: Scalar) -> Scalar:
    """Return (mantissa 2^exponent)^y, for a mantissa between √½ and √2."""
    s = (mantissa - 1) / (mantissa + 1)
    log = exponent * math.log(2) + s * polynomial(s * s, [2 / (2 * k + 1) for k in range(8)])
    root = clip(log * y, -110, 110) * (1 / 256)
    result = polynomial(root, [1 / math.factorial(k) for k in range(12)])
    for _ in range(8):
        result = result * result
    return result


FORMULAS: dict[str, Callable[..., Scalar]] = {
    each.__name__: each for each in (sin, cos, atan, fmod, power_of_parts)
}
