"""This module converts vectors between float32 and the storage type of each dtype.

Numba has no 16-bit floats on the CPU, so their vectors hold integers of type `DType.storage`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.numbers import saturated_bytes
from opkernels._backends.cpu.simd import VectorType, constant
from opkernels._core import dtypes
from opkernels._core.dtypes import DType


def widening(isa: str, dtype: DType) -> Any:
    """Return a helper that converts a vector of the dtype's storage type to float32."""
    return _conversion(conversions(isa)[dtype][0], types.float32)


def narrowing(isa: str, dtype: DType) -> Any:
    """Return a helper that converts float32 to `dtype`, rounding to even and saturating bytes."""
    return _conversion(conversions(isa)[dtype][1], from_dtype(np.dtype(dtype.storage)))


def conversions(isa: str) -> dict[DType, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Return each dtype's two `emit(builder, vector, result_type)`: to float32, and back."""
    native = isa != "generic"  # A generic processor may have no instructions for float16.
    return {
        dtypes.FLOAT32: (_unchanged, _unchanged),
        dtypes.FLOAT16: (_from_half, _to_half) if native else (_from_half_bits, _to_half_bits),
        dtypes.BFLOAT16: (_from_bfloat, _to_bfloat),
        dtypes.UINT8: (
            lambda b, x, floats: b.sitofp(b.zext(x, _words(x)), floats),
            saturated_bytes,
        ),
    }


def _conversion(emit: Callable[..., Any], element: Any) -> Any:
    @intrinsic
    def convert(_: Any, vector: Any) -> Any:
        result = VectorType(element, vector.lanes)
        return result(vector), lambda context, builder, _, args: emit(
            builder, args[0], context.get_value_type(result)
        )

    return convert


def _words(x: Any) -> Any:
    return ir.VectorType(I32, x.type.count)


def _unchanged(b: Any, x: Any, result: Any) -> Any:
    return x


def _from_bfloat(b: Any, x: Any, floats: Any) -> Any:
    bits = b.zext(x, _words(x))
    return b.bitcast(b.shl(bits, constant(bits, 16)), floats)


def _to_bfloat(b: Any, x: Any, storage: Any) -> Any:
    """Round with integer arithmetic, because the native instructions flush subnormals."""
    bits = b.bitcast(x, _words(x))
    odd = b.and_(b.lshr(bits, constant(bits, 16)), constant(bits, 1))
    rounded = b.add(b.add(bits, constant(bits, 0x7FFF)), odd)
    rounded = b.select(b.fcmp_unordered("uno", x, x), constant(bits, 0x7FC00000), rounded)
    return b.trunc(b.lshr(rounded, constant(bits, 16)), storage)


def _from_half(b: Any, x: Any, floats: Any) -> Any:
    return b.fpext(b.bitcast(x, ir.VectorType(ir.HalfType(), floats.count)), floats)


def _to_half(b: Any, x: Any, storage: Any) -> Any:
    return b.bitcast(b.fptrunc(x, ir.VectorType(ir.HalfType(), storage.count)), storage)


def _from_half_bits(b: Any, half: Any, floats: Any) -> Any:
    words = ir.VectorType(I32, floats.count)
    bits = b.zext(half, words)

    def n(value: int) -> Any:
        return constant(bits, value)

    magnitude = b.and_(bits, n(0x7FFF))
    bias = b.select(b.icmp_signed("<", magnitude, n(0x7C00)), n(112 << 23), n(224 << 23))
    subnormal = b.sitofp(magnitude, floats)
    subnormal = b.bitcast(b.fmul(subnormal, constant(subnormal, 2.0**-24)), words)
    value = b.select(
        b.icmp_signed("<", magnitude, n(0x400)), subnormal, b.add(b.shl(magnitude, n(13)), bias)
    )
    return b.bitcast(b.or_(value, b.shl(b.xor(bits, magnitude), n(16))), floats)


def _to_half_bits(b: Any, x: Any, storage: Any) -> Any:
    """Convert to float16 by bit manipulation, rounding to nearest even."""
    words = _words(x)
    bits = b.bitcast(x, words)

    def n(value: int) -> Any:
        return constant(bits, value)

    magnitude = b.and_(bits, n(0x7FFFFFFF))
    odd = b.and_(b.lshr(magnitude, n(13)), n(1))
    normal = b.lshr(b.add(b.add(magnitude, n(0xFFF - (112 << 23))), odd), n(13))
    subnormal = b.sub(
        b.bitcast(b.fadd(b.bitcast(magnitude, x.type), constant(x, 0.5)), words), n(126 << 23)
    )
    half = b.select(b.icmp_signed("<", magnitude, n(113 << 23)), subnormal, normal)
    half = b.select(b.icmp_signed(">", magnitude, n((143 << 23) - 1)), n(0x7C00), half)
    half = b.select(b.icmp_signed(">", magnitude, n(255 << 23)), n(0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, n(16)), n(0x8000))), storage)
