"""The elementary functions that a CPU has no instruction for, as formulas.

The precise ones are right to a few units in the last place.
"""

import math
from collections.abc import Callable

from opkernels._core.scalars import Scalar, clip, fma, if_less, minimum, polynomial, primitive

ROUNDER = 1.5 * 2.0**23  # Adding this leaves the nearest integer in a float's low bits.
_LOG2_E, _LN2 = math.log2(math.e), math.log(2)
_LN2_HIGH = 355 / 512  # Its multiples are exact.
# This is a minimax fit to 2^x from 0 to 1, which is within 1e-7.
_EXP2 = 1, 0.693151312, 0.24016445, 0.055799915, 0.00901702768, 0.00186713131

_power_of_two = primitive("power_of_two")  # It gives 2ⁿ from n + ROUNDER, for n in [−127, 128].
_exponent, _mantissa = primitive("exponent"), primitive("mantissa")  # The latter is √½ to √2.
_fraction = primitive("fraction")  # This is x − floor(x), or 0 for Inf. It needs AVX-512.
_scale = primitive("scale")  # This is x 2^floor(y). It needs AVX-512.


def _reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return n and p, such that exp(x) = (1 + p) 2ⁿ."""
    n = (x * _LOG2_E + ROUNDER) - ROUNDER
    r = fma(n, _LN2_HIGH - _LN2, fma(n, -_LN2_HIGH, x))
    return n, fma(polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r * r, r)


def exp(x: Scalar) -> Scalar:
    """Scale by two factors, which reach beyond the normal numbers at either end.

    What is surely 0 is not worked out, since an underflow costs some processors a hundred cycles.
    """
    n, p = _reduced(minimum(if_less(x, -104, 0, x), 89))
    half = (n * 0.5 + ROUNDER) - ROUNDER
    result = (p + 1) * _power_of_two(half + ROUNDER) * _power_of_two(n - half + ROUNDER)
    return if_less(x, -104, 0, result)


def tanh(x: Scalar) -> Scalar:
    """Go by way of exp(2 x) − 1, which is worked out without cancellation near 0."""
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
    """Return log(1 + x), with what the sum lost to rounding put back."""
    whole = x + 1
    return log(whole) + if_less(0, whole, if_less(x, math.inf, (x - (whole - 1)) / whole, 0), 0)


def _fast_exp(x: Scalar) -> Scalar:
    """Round the argument once more than `exp` does, and give 0 for subnormal results."""
    t = clip(x * _LOG2_E, -126.75, 128.25)
    rounded = (t - 0.5) + ROUNDER
    return polynomial(t - (rounded - ROUNDER), _EXP2) * _power_of_two(rounded)


def _fast_exp_avx512(x: Scalar) -> Scalar:
    t = x * _LOG2_E
    return _scale(polynomial(_fraction(t), _EXP2), t)


PRECISE: dict[str, Callable[..., Scalar]] = {"exp": exp, "tanh": tanh, "log": log, "log1p": log1p}


def fast(isa: str) -> dict[str, Callable[..., Scalar]]:
    """Return the formulas for epilogues, whose input is off by a few last places already."""
    return PRECISE | {"exp": _fast_exp_avx512 if isa == "avx512" else _fast_exp}
