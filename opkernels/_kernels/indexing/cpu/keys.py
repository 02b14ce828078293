"""These kernel helpers make and compare vectors of the keys that ../top_k.py describes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I64
from opkernels._backends.cpu.simd import VectorType, broadcast, call_llvm, constant


@intrinsic
def keys_of(_: Any, words: Any, flip: Any, infinity: Any, nan: Any) -> Any:
    """Return the keys of a vector of bits. The three scalars are int64."""
    result = VectorType(types.int64 if words.dtype == types.int64 else types.int32, words.lanes)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kind, is_float = context.get_value_type(result), b.icmp_signed("!=", args[2], I64(0))
        bits, all_but_sign = b.sext(args[0], kind), 2 ** (words.dtype.bitwidth - 1) - 1
        limit = b.select(is_float, args[2], I64(all_but_sign))
        flips, limits, nans, signs = (
            broadcast(b, b.trunc(scalar, kind.element), words.lanes)
            for scalar in (args[1], limit, args[3], b.sext(is_float, I64))
        )
        magnitude = b.and_(bits, constant(bits, all_but_sign))
        is_negative = b.icmp_signed("<", b.and_(bits, signs), constant(bits, 0))
        value = b.select(is_negative, b.sub(constant(bits, 0), magnitude), bits)
        return b.select(b.icmp_signed(">", magnitude, limits), nans, b.xor(value, flips))

    return result(words, types.int64, types.int64, types.int64), emit


@intrinsic
def if_below(_: Any, x: Any, y: Any, yes: Any, no: Any) -> Any:
    """Compare two vectors of integers, and pick lane by lane from two more."""
    return yes(x, y, yes, no), lambda _, b, __, args: b.select(
        b.icmp_signed("<", args[0], args[1]), args[2], args[3]
    )


@intrinsic
def least_lane(_: Any, x: Any) -> Any:
    name = f"llvm.vector.reduce.smin.v{x.lanes}i{x.dtype.bitwidth}"
    return x.dtype(x), lambda _, b, __, args: call_llvm(b, name, args[0].type.element, args[0])


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    """Return the vector (0, 1, 2, ...) of the type of `like`."""
    return like(like), lambda _, b, __, args: ir.Constant(args[0].type, list(range(like.lanes)))
