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
PIECE = 16  # bytes that every processor shuffles, and streams, in one instruction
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


def constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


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
                builder.store(
                    call_llvm(builder, name, kind, address, I32(1), mask, kind(None)), spare
                )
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
def store_pieces(_: Any, pointer: Any, vectors: Any, streams: Any) -> Any:
    """Write a vector, or a tuple of them. If it `streams`, go past the cache: see `can_stream`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        step = 8 * PIECE // pointer.dtype.bitwidth
        parts = (
            cgutils.unpack_tuple(builder, args[1])
            if isinstance(vectors, types.UniTuple)
            else [args[1]]
        )
        pieces = [
            pick(builder, v, v, range(i, i + step))
            for v in parts
            for i in range(0, v.type.count, step)
        ]
        address = builder.bitcast(args[0], pieces[0].type.as_pointer())
        with builder.if_else(args[2]) as branches:
            for branch, alignment in zip(branches, (PIECE, 1), strict=True):
                with branch:
                    for i, piece in enumerate(pieces):
                        done = builder.store(piece, builder.gep(address, [I64(i)]), align=alignment)
                        if alignment == PIECE:
                            done.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                    # LLVM would merge the two sides' stores, and drop the hint.
                    builder.asm(
                        ir.FunctionType(ir.VoidType(), []),
                        "",
                        "~{memory}" * (alignment > 1),
                        [],
                        True,
                    )

    return types.none(pointer, vectors, types.boolean), emit


@intrinsic
def can_stream(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda _, builder, __, args: cgutils.is_null(
        builder, builder.and_(builder.ptrtoint(args[0], I64), I64(PIECE - 1))
    )


@intrinsic
def end_streaming(_: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), emit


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
    """Unsigned lanes as `np.float32`; or floats as `np.uint8`, rounded and saturated, or as
    `np.uint16`, which carries the bits of a float16."""
    result = VectorType(kind.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, wanted, words = args[0], context.get_value_type(result), ir.VectorType(I32, vector.lanes)
        if result == vector:
            return x
        if result.dtype == types.float32:
            return builder.sitofp(builder.zext(x, words), wanted)
        if result.dtype == types.uint16:
            return builder.trunc(_half_bits(builder, x, words), wanted)
        x = builder.select(builder.fcmp_ordered(">", x, x.type(None)), x, x.type(None))
        x = _bound(">")[0](builder, x, constant(x, 255.0))
        # Adding 2**23 leaves the nearest integer in the low bits.
        return builder.trunc(builder.bitcast(builder.fadd(x, constant(x, 2.0**23)), words), wanted)

    return result(vector, kind), emit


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
