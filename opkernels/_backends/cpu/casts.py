"""These kernel helpers convert vectors between any two dtypes, float64 and integers included."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype

from opkernels._backends.cpu.elements import conversions
from opkernels._backends.cpu.jit import I32, I64
from opkernels._backends.cpu.numbers import rounded_unsigned
from opkernels._backends.cpu.simd import VectorType, broadcast, call_llvm, constant, join, pick
from opkernels._backends.cpu.translation import features
from opkernels._core.dtypes import BOOL, FLOAT32, DType

# These multiply unsigned 16-bit lanes, so many at once, and keep the high halves.
_HIGH_HALVES = {
    "avx512bw": ("llvm.x86.avx512.pmulhu.w.512", 32),
    "avx2": ("llvm.x86.avx2.pmulhu.w", 16),
}


def caster(isa: str, src: DType, dst: DType) -> Any:
    """Return a helper that converts a vector. Only integers may become integers, and they wrap."""

    @intrinsic
    def cast(_: Any, vector: Any) -> Any:
        return _vectors_of(dst, vector)(vector), lambda _, builder, __, args: _cast(
            builder, isa, args[0], src, dst
        )

    return cast


def rounder(isa: str, src: DType, dst: DType, truncates: bool) -> Any:
    """Return the helper `round_off(floats, least, most)`, which gives a vector of `dst`.

    An integer is either truncated and wrapped round, or clamped to the two float64 limits and
    rounded to the nearest. NaN gives 0. To be truncated, a float32 must fit int32.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, lanes = args[0], args[0].type.count
        if dst.is_float:
            return _cast(builder, isa, x, src, dst)
        wanted = ir.VectorType(ir.IntType(8 * dst.itemsize), lanes)
        words = ir.VectorType(I32 if src == FLOAT32 else I64, lanes)
        if truncates or dst == BOOL:
            size = _call(builder, "fabs", x)
            fits = builder.fcmp_ordered("<", size, constant(x, 2.0 ** (words.element.width - 1)))
            whole = builder.fptosi(builder.select(fits, x, x.type(None)), words)
            if dst == BOOL:
                return builder.zext(builder.icmp_signed("!=", whole, words(None)), wanted)
            return builder.trunc(whole, wanted)
        least, most = (
            broadcast(builder, builder.fptrunc(n, x.type.element), lanes) for n in args[1:]
        )
        if dst.kind == "i":
            x = builder.select(builder.fcmp_ordered("ord", x, x), x, x.type(None))
        x = builder.select(builder.fcmp_ordered(">", x, least), x, least)
        x = builder.select(builder.fcmp_ordered("<", x, most), x, most)
        if src == FLOAT32:
            return rounded_unsigned(builder, x, wanted)
        return builder.trunc(builder.fptosi(_call(builder, "rint", x), words), wanted)

    @intrinsic
    def round_off(_: Any, vector: Any, least: Any, most: Any) -> Any:
        return _vectors_of(dst, vector)(vector, least, most), emit

    return round_off


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, __, args: builder.fdiv(*args)


@intrinsic
def shifted_high_half(_: Any, vector: Any, factor: Any, shift: Any) -> Any:
    """Return vector × factor >> 16 + shift, for unsigned 16-bit numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, lanes = args[0], vector.lanes
        name, step = next((v for k, v in _HIGH_HALVES.items() if k in features()), ("", 0))
        if name and lanes % step == 0:  # LLVM would widen the lanes around this instruction.
            factors = broadcast(builder, args[1], step)
            parts = (pick(builder, x, x, range(i, i + step)) for i in range(0, lanes, step))
            high = join(builder, [call_llvm(builder, name, p.type, p, factors) for p in parts])
        else:
            words = ir.VectorType(I32, lanes)
            factors = builder.zext(broadcast(builder, args[1], lanes), words)
            product = builder.mul(builder.zext(x, words), factors)
            high = builder.trunc(builder.lshr(product, constant(product, 16)), x.type)
        return builder.lshr(high, broadcast(builder, args[2], lanes))

    return vector(vector, factor, shift), emit


def _vectors_of(dtype: DType, like: VectorType) -> VectorType:
    return VectorType(from_dtype(np.dtype(dtype.storage)), like.lanes)


def _call(builder: Any, name: str, x: Any) -> Any:
    return call_llvm(
        builder, f"llvm.{name}.v{x.type.count}{x.type.element.intrinsic_name}", x.type, x
    )


def _cast(builder: Any, isa: str, x: Any, src: DType, dst: DType) -> Any:
    def vectors(dtype: DType) -> Any:
        is_real = dtype.is_float and dtype.itemsize > 2
        real = ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
        return ir.VectorType(real if is_real else ir.IntType(8 * dtype.itemsize), x.type.count)

    if src == dst:
        return x
    if src.is_float and src.itemsize == 2:
        return _cast(
            builder, isa, conversions(isa)[src][0](builder, x, vectors(FLOAT32)), FLOAT32, dst
        )
    if dst.is_float and dst.itemsize == 2:
        return conversions(isa)[dst][1](builder, _cast(builder, isa, x, src, FLOAT32), vectors(dst))
    if src.is_float:
        return (builder.fptrunc if dst == FLOAT32 else builder.fpext)(x, vectors(dst))
    if src == BOOL:  # A mask that was viewed as bool may hold any byte.
        x = builder.zext(builder.icmp_unsigned("!=", x, x.type(None)), x.type)
    extend = builder.sext if src.kind == "i" else builder.zext
    if not dst.is_float:
        return (extend if dst.itemsize > src.itemsize else builder.trunc)(x, vectors(dst))
    if src.itemsize < 4:
        return builder.sitofp(extend(x, ir.VectorType(I32, x.type.count)), vectors(dst))
    return (builder.sitofp if src.kind == "i" else builder.uitofp)(x, vectors(dst))
