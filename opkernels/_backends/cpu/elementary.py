"""This module approximates the elementary functions that a CPU has no instruction for.

The formulas in `PRECISE` are accurate to a few units in the last place (ulps).
"""

import functools
import math
from collections.abc import Callable

from opkernels._core.scalars import (
    Scalar,
    clip,
    fma,
    if_equal,
    if_less,
    minimum,
    polynomial,
    primitive,
)

ROUNDER = 1.5 * 2.0**23  # Adding this leaves the nearest integer in a float's low bits.
_LOG2_E, _LN2 = math.log2(math.e), math.log(2)
_LN2_HIGH = 355 / 512  # This high part of ln 2 has few bits, so its multiples are exact.
# This is a minimax fit to 2^x on [0, 1], with an error below 1e-7.
_EXP2 = 1, 0.693151312, 0.24016445, 0.055799915, 0.00901702768, 0.00186713131
_COARSE_EXP2 = 1, 0.693044845, 0.241280205, 0.0522424748, 0.0134266839  # Its error is below 3e-6.

_power_of_two = primitive("power_of_two")  # It gives 2ⁿ from n + ROUNDER, for n in [−127, 128].
_exponent, _mantissa = primitive("exponent"), primitive("mantissa")  # The mantissa is √½ to √2.
_fraction = primitive("fraction")  # This is x − floor(x), or 0 for Inf. It needs AVX-512.
_power_of_parts = primitive("power_of_parts")  # It is in float64_formulas.py.
_scale = primitive("scale")  # This is x 2^floor(y). It needs AVX-512.
_reciprocal = primitive("reciprocal")  # Its error is below 7e-5. It needs AVX-512.


def _reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return n and p, such that exp(x) = (1 + p) 2ⁿ."""
    n = (x * _LOG2_E + ROUNDER) - ROUNDER
    r = fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x))
    return n, fma(polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r * r, r)


def exp(x: Scalar) -> Scalar:
    """Return exp(x). 2ⁿ is applied as two factors, so that results can be subnormal or overflow.

    A result that must be 0 is not computed, since an underflow costs some processors 100 cycles.
    """
    n, p = _reduced(minimum(if_less(x, -104, 0, x), 89))
    half = (n * 0.5 + ROUNDER) - ROUNDER
    result = (p + 1) * _power_of_two(half + ROUNDER) * _power_of_two(n - half + ROUNDER)
    return if_less(x, -104, 0, result)


def tanh(x: Scalar) -> Scalar:
    """Return tanh(x) from exp(2 x) − 1, which is computed without cancellation near 0."""
    n, p = _reduced(clip(x + x, -20, 20))
    scale = _power_of_two(n + ROUNDER)
    less_one = fma(p, scale, scale - 1)
    return less_one / (less_one + 2)


def normal_log(x: Scalar) -> Scalar:
    """Return the logarithm of a positive normal number, Inf or NaN."""
    mantissa = _mantissa(x)
    s = (mantissa - 1) / (mantissa + 1)
    series = polynomial(s * s, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    return if_less(x, math.inf, fma(_exponent(x), _LN2, series * s), x)


def log(x: Scalar) -> Scalar:
    lifted = normal_log(x * 2.0**24) - 24 * _LN2
    small = if_less(0, x, lifted, if_less(x, 0, math.nan, -math.inf))
    return if_less(x, 2.0**-126, small, normal_log(x))


def log1p(x: Scalar) -> Scalar:
    """Return log(1 + x), corrected for the rounding error of 1 + x."""
    whole = x + 1
    return log(whole) + if_less(0, whole, if_less(x, math.inf, (x - (whole - 1)) / whole, 0), 0)


def rint(x: Scalar) -> Scalar:
    """Round to the nearest integer, with ties to even. A float above 2²³ is whole already."""
    size = (abs(x) + 2.0**23) - 2.0**23
    return if_less(abs(x), 2.0**23, if_equal(size, 0, x * 0, if_less(x, 0, -size, size)), x)


def power(x: Scalar, y: Scalar) -> Scalar:
    """Return x to the power y, with the special cases of C's `pow`."""
    size, lift = abs(x), if_less(abs(x), 2.0**-126, 24, 0)
    normal = size * _power_of_two(lift + ROUNDER)
    exponent = if_less(size, math.inf, if_equal(x, 0, -math.inf, _exponent(normal) - lift), size)
    result = _power_of_parts(_mantissa(normal), exponent, y)
    result = if_equal(size, 1, if_equal(y, y, 1, y), result)
    signed = if_equal(rint(y * 0.5) * 2, y, result, if_less(x + 1 / x, 0, -result, result))
    fractional = if_less(x, 0, if_less(-math.inf, x, math.nan, result), result)
    return if_equal(x, 1, 1, if_equal(y, 0, 1, if_equal(rint(y), y, signed, fractional)))


def _fast_exp(x: Scalar) -> Scalar:
    """Approximate exp(x), rounding the argument once more than `exp` and flushing subnormals."""
    t = clip(x * _LOG2_E, -126.75, 128.25)
    rounded = (t - 0.5) + ROUNDER
    return polynomial(t - (rounded - ROUNDER), _EXP2) * _power_of_two(rounded)


def _fast_exp_avx512(x: Scalar, fit: tuple[float, ...] = _EXP2) -> Scalar:
    t = x * _LOG2_E
    return _scale(polynomial(_fraction(t), fit), t)


PRECISE: dict[str, Callable[..., Scalar]] = {
    "exp": exp,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "rint": rint,
    "pow": power,
}


def fast(isa: str, coarse: bool) -> dict[str, Callable[..., Scalar]]:
    """Return the formulas for epilogues, whose input is already off by a few ulps.

    The `coarse` ones are for results that are rounded to 16 bits.
    """
    if coarse and isa == "avx512":
        exp = functools.partial(_fast_exp_avx512, fit=_COARSE_EXP2)
        return PRECISE | {"exp": exp, "divide": lambda x, y: x * _reciprocal(y)}
    return PRECISE | {"exp": _fast_exp_avx512 if isa == "avx512" else _fast_exp}
