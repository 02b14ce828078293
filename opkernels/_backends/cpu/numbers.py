"""These kernel helpers convert vectors of integers, and multiply them exactly."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.elementary import ROUNDER
from opkernels._backends.cpu.jit import I32
from opkernels._backends.cpu.simd import VectorType, broadcast, call_llvm, constant, join, pick
from opkernels._backends.cpu.target import LANES

_PAIR_PRODUCTS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}


@intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """Convert a vector's elements to the type `kind`.

    Integers convert to `np.float32`, or to other integers with wraparound. Floats that hold whole
    numbers convert to `np.int32`.
    """
    result = VectorType(kind.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, wanted, words = args[0], context.get_value_type(result), ir.VectorType(I32, vector.lanes)
        if result == vector:
            return x
        if vector.dtype != types.float32:
            x = (builder.sext if vector.dtype.signed else builder.zext)(x, words)
            return (builder.sitofp if result.dtype == types.float32 else builder.trunc)(x, wanted)
        assert result.dtype == types.int32
        return builder.fptosi(x, wanted)

    return result(vector, kind), emit


@intrinsic
def nearest_byte(_: Any, vector: Any) -> Any:
    """Round floats of magnitude below 2**22 to integers, ties to even, modulo 256."""
    result = VectorType(types.uint8, vector.lanes)
    return result(vector), lambda context, builder, _, args: _low_bits(
        builder, args[0], context.get_value_type(result)
    )


def saturated_bytes(builder: Any, x: Any, kind: Any) -> Any:
    """Emit the rounding of floats to bytes, with saturation. NaN gives 0."""
    x = builder.select(builder.fcmp_ordered(">", x, x.type(None)), x, x.type(None))
    x = builder.select(builder.fcmp_ordered(">", x, top := constant(x, 255.0)), top, x)
    return _low_bits(builder, x, kind)


def _low_bits(builder: Any, x: Any, kind: Any) -> Any:
    shifted = builder.fadd(x, constant(x, ROUNDER))
    return builder.trunc(builder.bitcast(shifted, ir.VectorType(I32, x.type.count)), kind)


def pair_product(isa: str, vnni: bool) -> Any:
    """Return a helper that computes `total[i] + pair[0] * b[2 i] + pair[1] * b[2 i + 1]` exactly.

    `pair` and `b` are int16, because the instructions for bytes would saturate. The accumulator
    `total` is int32.
    """
    lanes = LANES[isa]

    def in_register(builder: Any, a: Any, b: Any, total: Any) -> Any:
        if vnni:
            a, b = (builder.bitcast(x, total.type) for x in (a, b))
            name = f"llvm.x86.avx512.vpdpwssd.{32 * lanes}"
            return call_llvm(builder, name, total.type, total, a, b)
        if isa in _PAIR_PRODUCTS:
            total = builder.add(total, call_llvm(builder, _PAIR_PRODUCTS[isa], total.type, a, b))
            # This empty asm stops LLVM from reassociating the adds, which would cost registers.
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
