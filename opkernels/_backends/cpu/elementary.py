"""Comparisons and elementary functions of float32 vectors, to a few units in the last place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I32, inline
from opkernels._backends.cpu.numbers import ROUNDER, convert
from opkernels._backends.cpu.simd import (
    Vector,
    VectorType,
    at_least,
    at_most,
    call_llvm,
    constant,
    fma,
    pick,
    splat,
)

LOG2_E = float(np.log2(np.e))
LN2_HEAD, LN2_TAIL = 355 / 512, float(np.log(2) - 355 / 512)  # multiples of the head are exact
MANTISSA, HALF_ROOT_BITS = 1 << 23, 0x3F3504F3  # of √½


def _lanewise(emit: Callable[..., Any], dtype: Any = None) -> Any:
    """A helper from `emit(builder, *vectors)`. Its result is like the last, or of `dtype`."""

    @intrinsic
    def helper(_: Any, *vectors: Any) -> Any:
        result = VectorType(dtype or vectors[-1].dtype, vectors[-1].lanes)
        return result(types.StarArgTuple(vectors)), lambda _, builder, __, packed: emit(
            builder, *(builder.extract_value(packed[0], i) for i in range(len(vectors)))
        )

    return helper


def _standard(name: str) -> Any:
    return _lanewise(lambda b, x: call_llvm(b, f"llvm.{name}.v{x.type.count}f32", x.type, x))


def _keeping_nan(comparison: str) -> Callable[..., Any]:
    """The processor's own maximum keeps a NaN of `x`. A mask of ones is a NaN too."""

    def emit(b: Any, x: Any, y: Any) -> Any:
        words = ir.VectorType(I32, x.type.count)
        chosen = b.bitcast(b.select(b.fcmp_ordered(comparison, y, x), y, x), words)
        return b.bitcast(b.or_(chosen, b.sext(b.fcmp_unordered("uno", y, y), words)), x.type)

    return emit


def _greatest(b: Any, x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        x = _keeping_nan(">")(b, *(pick(b, x, x, range(i, i + half)) for i in (0, half)))
    return x


divide = _lanewise(lambda b, x, y: b.fdiv(x, y))
sqrt, absolute = _standard("sqrt"), _standard("fabs")
maximum, minimum = _lanewise(_keeping_nan(">")), _lanewise(_keeping_nan("<"))
lane_maximum = _lanewise(lambda b, x: pick(b, y := _greatest(b, x), y, [0] * x.type.count))
# Each of these compares its first two vectors, and picks from the other two.
if_less = _lanewise(lambda b, x, y, yes, no: b.select(b.fcmp_ordered("<", x, y), yes, no))
if_same = _lanewise(lambda b, i, j, yes, no: b.select(b.icmp_signed("==", i, j), yes, no))
if_beats = _lanewise(  # is greater, or is NaN where the other is not
    lambda b, x, y, yes, no: b.select(
        b.and_(b.fcmp_unordered(">", x, y), b.fcmp_ordered("ord", y, y)), yes, no
    )
)
as_longs = _lanewise(
    lambda b, i: b.sext(i, ir.VectorType(ir.IntType(64), i.type.count)), types.int64
)
_bits = _lanewise(lambda b, x: b.bitcast(x, ir.VectorType(I32, x.type.count)), types.int32)
_exponent = _lanewise(lambda b, i: b.ashr(i, constant(i, 23)))
_from_bits = _lanewise(
    lambda b, i: b.bitcast(i, ir.VectorType(ir.FloatType(), i.type.count)), types.float32
)


@inline
def like(x: Vector, value: float) -> Vector:
    return splat(np.float32(value), x.lanes)


@inline
def _power_of_two(n: Vector) -> Vector:
    return _from_bits((_bits(n + ROUNDER) + 127) * MANTISSA)


@inline
def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """n and p, such that exp(x) = (1 + p) 2ⁿ."""
    n = (x * LOG2_E + ROUNDER) - ROUNDER
    r = fma(n, like(x, -LN2_TAIL), fma(n, like(x, -LN2_HEAD), x))
    p = fma(fma(like(x, 1 / 5040), r, like(x, 1 / 720)), r, like(x, 1 / 120))
    p = fma(fma(fma(p, r, like(x, 1 / 24)), r, like(x, 1 / 6)), r, like(x, 1 / 2))
    return n, fma(p, r * r, r)


@inline
def exp(x: Vector) -> Vector:
    """Two factors reach beyond the normal numbers, at either end. What is surely 0 is not worked
    out, since an underflow costs some processors a hundred cycles."""
    least, zero = like(x, -104), like(x, 0)
    n, p = _reduced(at_most(if_less(x, least, zero, x), 89))
    half = (n * 0.5 + ROUNDER) - ROUNDER
    return if_less(x, least, zero, (p + 1) * _power_of_two(half) * _power_of_two(n - half))


@inline
def tanh(x: Vector) -> Vector:
    """By way of exp(2 x) − 1, which is worked out without cancelling near 0."""
    n, p = _reduced(at_most(at_least(x + x, -20), 20))
    scale = _power_of_two(n)
    less_one = fma(p, scale, scale - 1)
    return divide(less_one, less_one + 2)


@inline
def log(x: Vector) -> Vector:
    """Of a positive normal number, Inf or NaN."""
    n = _exponent(_bits(x) - HALF_ROOT_BITS)
    m = _from_bits(_bits(x) - n * MANTISSA)  # from √½ to √2
    s = divide(m - 1, m + 1)
    z = s * s
    p = fma(fma(like(x, 2 / 9), z, like(x, 2 / 7)), z, like(x, 2 / 5))
    p = fma(fma(p, z, like(x, 2 / 3)), z, like(x, 2))
    result = fma(convert(n, np.float32), like(x, LN2_HEAD + LN2_TAIL), p * s)
    return if_less(x, like(x, np.inf), result, x)


@inline
def any_log(x: Vector) -> Vector:
    """Of subnormal numbers, zero and negative numbers too."""
    zero, least_normal = like(x, 0), like(x, 2.0**-126)
    lifted = log(x * 2.0**24) - 24 * (LN2_HEAD + LN2_TAIL)
    small = if_less(zero, x, lifted, if_less(x, zero, like(x, np.nan), like(x, -np.inf)))
    return if_less(x, least_normal, small, log(x))


@inline
def log1p(x: Vector) -> Vector:
    """log(1 + x), with what the sum lost to rounding put back."""
    whole = x + 1
    return log(whole) + divide(x - (whole - 1), whole)
