"""This module converts vectors between float32 and the storage type of each dtype.

Numba has no 16-bit floats on the CPU, so their vectors hold integers of type `DType.storage`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.numbers import rounded_unsigned, saturated_signed, saturated_unsigned
from opkernels._backends.cpu.simd import VectorType, call_llvm, constant, join, pick
from opkernels._backends.cpu.translation import features
from opkernels._core import dtypes
from opkernels._core.dtypes import DType

_IS_SUBNORMAL = I32(0x20)  # This is an immediate of `vfpclassps`.


def widening(isa: str, dtype: DType) -> Any:
    """Return a helper that converts a vector of the dtype's storage type to float32."""
    return _conversion(conversions(isa)[dtype][0], types.float32)


def narrowing(isa: str, dtype: DType, may_flush: bool = False, in_range: bool = False) -> Any:
    """Return a helper that converts float32 to `dtype`, rounding to even and saturating integers.

    With `may_flush`, a subnormal bfloat16 may become zero, which is faster. With `in_range`,
    integers need no saturation.
    """
    emit = conversions(isa)[dtype][1]
    if may_flush and dtype == dtypes.BFLOAT16:
        emit = functools.partial(emit, may_flush=True)
    if in_range and dtype.kind == "u":
        emit = rounded_unsigned
    return _conversion(emit, from_dtype(np.dtype(dtype.storage)))


def conversions(isa: str) -> dict[DType, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Return each dtype's two `emit(builder, vector, result_type)`: to float32, and back."""
    native = isa != "generic"  # A generic processor may have no instructions for float16.
    unsigned = (lambda b, x, floats: b.sitofp(b.zext(x, _words(x)), floats)), saturated_unsigned
    return {
        dtypes.FLOAT32: (_unchanged, _unchanged),
        dtypes.FLOAT16: (_from_half, _to_half) if native else (_from_half_bits, _to_half_bits),
        dtypes.BFLOAT16: (_from_bfloat, _to_bfloat),
        dtypes.UINT8: unsigned,
        dtypes.UINT16: unsigned,
        dtypes.INT8: (lambda b, x, floats: b.sitofp(x, floats), saturated_signed),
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


def _to_bfloat(b: Any, x: Any, storage: Any, may_flush: bool = False) -> Any:
    """Round with AVX-512's instruction, unless a lane is subnormal, which that would flush."""
    lanes = x.type.count
    if "avx512bf16" not in features() or lanes % 16:
        return _to_bfloat_bits(b, x, storage)
    parts = [pick(b, x, x, range(i, i + 16)) for i in range(0, lanes, 16)]
    if lanes % 32:
        kind, name = ir.VectorType(storage.element, 16), "llvm.x86.avx512bf16.cvtneps2bf16.512"
        native = join(b, [call_llvm(b, name, kind, part) for part in parts])
    else:
        kind, name = ir.VectorType(storage.element, 32), "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        pairs = zip(parts[1::2], parts[::2], strict=True)
        native = join(b, [call_llvm(b, name, kind, *pair) for pair in pairs])
    if may_flush:
        return native
    mask, name = ir.VectorType(ir.IntType(1), 16), "llvm.x86.avx512.fpclass.ps.512"
    subnormal = functools.reduce(b.or_, (call_llvm(b, name, mask, p, _IS_SUBNORMAL) for p in parts))
    result = cgutils.alloca_once_value(b, native)
    with b.if_then(cgutils.is_not_null(b, b.bitcast(subnormal, ir.IntType(16))), likely=False):
        b.store(_to_bfloat_bits(b, x, storage), result)
    return b.load(result)


def _to_bfloat_bits(b: Any, x: Any, storage: Any) -> Any:
    bits = b.bitcast(x, _words(x))
    odd = b.and_(b.lshr(bits, constant(bits, 16)), constant(bits, 1))
    rounded = b.add(b.add(bits, constant(bits, 0x7FFF)), odd)
    rounded = b.select(b.fcmp_unordered("uno", x, x), constant(bits, 0x7FC00000), rounded)
    return b.trunc(b.lshr(rounded, constant(bits, 16)), storage)


def _truncated(b: Any, x: Any, floats: Any) -> Any:
    bits = b.bitcast(x, _words(x))
    return b.bitcast(b.and_(bits, constant(bits, -1 << 16)), floats)


def _high_halves(b: Any, x: Any, storage: Any) -> Any:
    halves = b.bitcast(x, ir.VectorType(storage.element, 2 * storage.count))
    return pick(b, halves, halves, range(1, 2 * storage.count, 2))


# Both round float32 towards zero to bfloat16. The first gives float32, and the second the storage.
truncated_to_bfloat16 = _conversion(_truncated, types.float32)
high_halves = _conversion(_high_halves, types.uint16)


def _unzipped(b: Any, x: Any, floats: Any) -> Any:
    words = b.bitcast(x, ir.VectorType(I32, floats.count // 2))
    halves = [b.shl(words, constant(words, 16)), b.and_(words, constant(words, -1 << 16))]
    return b.bitcast(join(b, halves), floats)


# This widens bfloat16 with no shuffle, which leaves the even elements before the odd ones.
unzipped_bfloat16 = _conversion(_unzipped, types.float32)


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
