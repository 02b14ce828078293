"""Vectors of numbers other than float32: conversions, and products of integers.

Numba has no float16 on the CPU, so `np.uint16` carries its bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import VectorType, broadcast, call_llvm, constant, join, pick
from opkernels._backends.cpu.target import LANES

_PAIR_PRODUCTS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}
ROUNDER = 1.5 * 2.0**23  # adding this leaves the nearest integer in a float's low bits


@intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """Integers as `np.float32`, or as other integers, which wrap. Floats as `np.uint8`, rounded
    and saturated; as `np.uint16`, for a float16; or, if they are whole, as `np.int32`."""
    result = VectorType(kind.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, wanted, words = args[0], context.get_value_type(result), ir.VectorType(I32, vector.lanes)
        if result == vector:
            return x
        if vector.dtype != types.float32:
            x = (builder.sext if vector.dtype.signed else builder.zext)(x, words)
            return (builder.sitofp if result.dtype == types.float32 else builder.trunc)(x, wanted)
        if result.dtype == types.int32:
            return builder.fptosi(x, wanted)
        if result.dtype == types.uint16:
            return builder.trunc(_half_bits(builder, x, words), wanted)
        x = builder.select(builder.fcmp_ordered(">", x, x.type(None)), x, x.type(None))
        x = builder.select(builder.fcmp_ordered(">", x, top := constant(x, 255.0)), top, x)
        return _low_bits(builder, x, wanted)

    return result(vector, kind), emit


@intrinsic
def nearest_byte(_: Any, vector: Any) -> Any:
    """Floats of less than 2**22 rounded to integers, ties to even, modulo 256."""
    result = VectorType(types.uint8, vector.lanes)
    return result(vector), lambda context, builder, _, args: _low_bits(
        builder, args[0], context.get_value_type(result)
    )


def _low_bits(builder: Any, x: Any, kind: Any) -> Any:
    shifted = builder.fadd(x, constant(x, ROUNDER))
    return builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, x.type.count)), kind)


def halves(isa: str) -> tuple[Any, Any]:
    """Helpers from the bits of float16 to float32, and back."""

    @intrinsic
    def widen(_: Any, bits: Any) -> Any:
        result = VectorType(types.float32, bits.lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            floats = context.get_value_type(result)
            if isa == "generic":
                return _half_value(builder, args[0], floats)
            halves = ir.VectorType(ir.HalfType(), bits.lanes)
            return builder.fpext(builder.bitcast(args[0], halves), floats)

        return result(bits), emit

    @intrinsic
    def narrow(_: Any, vector: Any) -> Any:
        result = VectorType(types.uint16, vector.lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            bits, n = context.get_value_type(result), vector.lanes
            if isa == "generic":
                return builder.trunc(_half_bits(builder, args[0], ir.VectorType(I32, n)), bits)
            return builder.bitcast(builder.fptrunc(args[0], ir.VectorType(ir.HalfType(), n)), bits)

        return result(vector), emit

    return widen, narrow


def _half_value(b: Any, half: Any, floats: Any) -> Any:
    words = ir.VectorType(I32, floats.count)
    bits = b.zext(half, words)

    def n(value: int) -> Any:
        return constant(bits, value)

    size = b.and_(bits, n(0x7FFF))
    bias = b.select(b.icmp_signed("<", size, n(0x7C00)), n(112 << 23), n(224 << 23))
    tiny = b.sitofp(size, floats)
    tiny = b.bitcast(b.fmul(tiny, constant(tiny, 2.0**-24)), words)
    value = b.select(b.icmp_signed("<", size, n(0x400)), tiny, b.add(b.shl(size, n(13)), bias))
    return b.bitcast(b.or_(value, b.shl(b.xor(bits, size), n(16))), floats)


def _half_bits(b: Any, x: Any, words: Any) -> Any:
    """Rounded to nearest even in integers, since not every processor has the instruction."""
    bits = b.bitcast(x, words)

    def n(value: int) -> Any:
        return constant(bits, value)

    size = b.and_(bits, n(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, n(13)), n(1))
    normal = b.lshr(b.add(b.add(size, n(0xFFF - (112 << 23))), odd), n(13))
    tiny = b.sub(b.bitcast(b.fadd(b.bitcast(size, x.type), constant(x, 0.5)), words), n(126 << 23))
    half = b.select(b.icmp_signed("<", size, n(113 << 23)), tiny, normal)
    half = b.select(b.icmp_signed(">", size, n((143 << 23) - 1)), n(0x7C00), half)
    half = b.select(b.icmp_signed(">", size, n(255 << 23)), n(0x7E00), half)
    return b.or_(half, b.and_(b.lshr(bits, n(16)), n(0x8000)))


def pair_product(isa: str, vnni: bool) -> Any:
    """A helper that gives `total[i] + pair[0] * b[2 i] + pair[1] * b[2 i + 1]`, exactly.

    `pair` and `b` are int16, and `total` is int32. The instructions for bytes would saturate.
    """
    lanes = LANES[isa]

    def in_register(builder: Any, a: Any, b: Any, total: Any) -> Any:
        if vnni:
            a, b = (builder.bitcast(x, total.type) for x in (a, b))
            name = f"llvm.x86.avx512.vpdpwssd.{32 * lanes}"
            return call_llvm(builder, name, total.type, total, a, b)
        if isa in _PAIR_PRODUCTS:
            total = builder.add(total, call_llvm(builder, _PAIR_PRODUCTS[isa], total.type, a, b))
            # No instruction, but LLVM cannot regroup sums across it, which costs registers.
            kind = ir.FunctionType(total.type, [total.type])
            return builder.asm(kind, "", "=v,0", [total], side_effect=False)
        for first in (0, 1):
            x, y = (pick(builder, v, v, range(first, 2 * lanes, 2)) for v in (a, b))
            product = builder.mul(builder.sext(x, total.type), builder.sext(y, total.type))
            total = builder.add(total, product)
        return total

    @intrinsic
    def add_pairs(_: Any, pair: Any, b: Any, total: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pair, b, total = args
            words = broadcast(builder, builder.bitcast(pair, I32), lanes)
            a = builder.bitcast(words, ir.VectorType(pair.type.element, 2 * lanes))
            parts = [
                in_register(
                    builder,
                    a,
                    pick(builder, b, b, range(2 * i, 2 * (i + lanes))),
                    pick(builder, total, total, range(i, i + lanes)),
                )
                for i in range(0, total.type.count, lanes)
            ]
            return join(builder, parts)

        return total(pair, b, total), emit

    return add_pairs
