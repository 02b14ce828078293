"""Explicit vectors for CPU kernels.

A vector may be wider than a register: LLVM splits it. So one source serves AVX2, AVX-512 and NEON,
and only the widths differ. Vectors have `+`, `-`, `*` and `>>`, with a scalar or a vector on the
right, and a constant `.lanes`. No operation is reassociated, and none assumes finite values.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr,
    models,
    register_model,
    type_callable,
)

from opkernels.runtime.cpu.jit import I32, I64

Vector: TypeAlias = Any  # for annotations
_BYTE_POINTER = ir.IntType(8).as_pointer()


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"{dtype}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@infer_getattr
class _VectorAttributes(templates.AttributeTemplate):
    key = VectorType

    def resolve_lanes(self, vector: VectorType) -> Any:
        return types.literal(vector.lanes)


@lower_getattr(VectorType, "lanes")
def _lanes(context: Any, builder: Any, vector: VectorType, value: Any) -> Any:
    return I64(vector.lanes)


def pick(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(order))(order))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return pick(builder, one, one, [0] * lanes)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


# Memory. `count` is how many lanes exist there: nothing past them is touched.


def _mask(builder: Any, count: Any, lanes: int) -> Any:
    index = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", index, _splat(builder, builder.trunc(count, I32), lanes))


def _is_partial(builder: Any, count: Any, kind: Any) -> Any:
    return builder.icmp_signed("<", count, I64(kind.count))


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any, count: Any) -> Any:
    """`lanes` values. Those past `count` are zero."""
    result = VectorType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        address = builder.bitcast(args[0], kind.as_pointer())
        spare = cgutils.alloca_once(builder, kind)
        partial = _is_partial(builder, args[2], kind)
        if result.dtype != types.float32:  # most processors cannot mask bytes: go by the stack
            with builder.if_then(partial, likely=False):
                builder.store(kind(None), spare)
                size = context.get_abi_sizeof(kind.element)
                cgutils.raw_memcpy(builder, spare, address, args[2], size)
            return builder.load(builder.select(partial, spare, address), align=1)
        with builder.if_else(partial, likely=False) as (some, whole):
            with some:
                mask = _mask(builder, args[2], kind.count)
                name = f"llvm.masked.load.v{kind.count}f32.p0"
                builder.store(call_llvm(builder, name, kind, address, I32(1), mask, kind(None)), spare)
            with whole:
                builder.store(builder.load(address, align=1), spare)
        return builder.load(spare)

    return result(pointer, lanes, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes, or all if there are fewer."""
    if pointer.dtype != vector.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = args[1].type
        address = builder.bitcast(args[0], kind.as_pointer())
        partial = _is_partial(builder, args[2], kind)
        if vector.dtype != types.float32:
            spare = cgutils.alloca_once(builder, kind)
            builder.store(args[1], builder.select(partial, spare, address), align=1)
            with builder.if_then(partial, likely=False):
                size = context.get_abi_sizeof(kind.element)
                cgutils.raw_memcpy(builder, address, spare, args[2], size)
            return
        with builder.if_else(partial, likely=False) as (some, whole):
            with some:
                mask = _mask(builder, args[2], kind.count)
                name = f"llvm.masked.store.v{kind.count}f32.p0"
                call_llvm(builder, name, ir.VoidType(), args[1], address, I32(1), mask)
            with whole:
                builder.store(args[1], address, align=1)

    return types.none(pointer, vector, types.int64), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to fetch a cache line. Any address will do: this never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(args[0], _BYTE_POINTER)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.none(pointer), emit


# Arithmetic


@intrinsic(prefer_literal=True)
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    result = VectorType(types.unliteral(scalar), lanes.literal_value)
    return result(result.dtype, lanes), lambda _, builder, __, args: _splat(
        builder, args[0], result.lanes
    )


@intrinsic
def fma(_: Any, a: Any, b: Any, total: Any) -> Any:
    """a * b + total, in one instruction where the processor has it."""
    name = f"llvm.fmuladd.v{total.lanes}f32"
    return total(total, total, total), lambda _, builder, __, args: call_llvm(
        builder, name, args[0].type, *args
    )


def _binary(function: Any, on_floats: Callable[..., Any] | None, on_integers: Any) -> Any:
    type_callable(function)(lambda _: lambda a, b: a if isinstance(a, VectorType) else None)

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (a, b), (vector, other) = args, signature.args
        if other != vector:
            b = _splat(builder, context.cast(builder, b, other, vector.dtype), vector.lanes)
        return (on_floats if vector.dtype == types.float32 else on_integers)(builder, a, b)


def at_least(vector: Vector, bound: Any) -> Vector:
    """The larger of each lane and `bound`. NaN stays NaN; integers count as signed."""


def at_most(vector: Vector, bound: Any) -> Vector:
    """The smaller of each lane and `bound`. NaN stays NaN; integers count as signed."""


def scale_negative(vector: Vector, factor: Any) -> Vector:
    """The negative lanes times `factor`, and the others as they are."""


def _bound(comparison: str) -> tuple[Any, Any]:
    return (
        lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), b, a),
        lambda builder, a, b: builder.select(builder.icmp_signed(comparison, a, b), b, a),
    )


def _scale_negative(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, a.type(None)), builder.fmul(a, b), a)


_binary(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_binary(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_binary(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_binary(operator.rshift, None, ir.IRBuilder.ashr)
_binary(at_least, *_bound("<"))
_binary(at_most, *_bound(">"))
_binary(scale_negative, _scale_negative, None)


@intrinsic
def convert(_: Any, vector: Any, kind: Any) -> Any:
    """Integer lanes widened or cut to `kind`, such as `np.int32`. Floats stay as they are."""
    result = VectorType(kind.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == vector:
            return args[0]
        widen = builder.sext if vector.dtype.signed else builder.zext
        change = widen if result.dtype.bitwidth > vector.dtype.bitwidth else builder.trunc
        return change(args[0], context.get_value_type(result))

    return result(vector, kind), emit


# Rearrangement


@intrinsic(prefer_literal=True)
def deinterleave(_: Any, vector: Any, ways: Any) -> Any:
    """(a0, b0, a1, b1, ...) as the tuple (a, b), for any number of ways."""
    count = ways.literal_value
    result = types.UniTuple(VectorType(vector.dtype, vector.lanes // count), count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [pick(builder, args[0], args[0], range(i, vector.lanes, count)) for i in range(count)]
        return context.make_tuple(builder, result, parts)

    return result(vector, ways), emit


@intrinsic
def interleave(_: Any, vectors: Any) -> Any:
    """The inverse of `deinterleave`, for up to four vectors."""
    count, lanes = len(vectors), vectors.dtype.lanes

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (cgutils.unpack_tuple(builder, args[0]) * 4)[:4]
        if count > 2:
            a, b = pick(builder, a, b, range(2 * lanes)), pick(builder, c, d, range(2 * lanes))
        return pick(builder, a, b, (v * lanes + i for i in range(lanes) for v in range(count)))

    return VectorType(vectors.dtype.dtype, count * lanes)(vectors), emit


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """A tuple of n vectors of n lanes, transposed by swapping ever larger blocks."""
    n = len(square)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = cgutils.unpack_tuple(builder, args[0])
        for bit in (1 << power for power in range(n.bit_length() - 1)):
            for top in (i for i in range(n) if not i & bit):
                a, b = lines[top], lines[top + bit]
                lines[top] = pick(builder, a, b, (n + i - bit if i & bit else i for i in range(n)))
                lines[top + bit] = pick(builder, a, b, (n + i if i & bit else i + bit for i in range(n)))
        return context.make_tuple(builder, square, lines)

    return square(square), emit
