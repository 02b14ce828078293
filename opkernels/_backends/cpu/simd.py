"""This module gives CPU kernels explicit SIMD vectors.

A vector may be wider than a register: LLVM splits it. So one source serves AVX2, AVX-512 and NEON,
and only the widths differ. A vector has a constant `.lanes`, which should be a power of two. It
has `+`, `-` and `*`, with a scalar or a vector on the right. Nothing is reassociated or assumed
finite.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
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

from opkernels._backends.cpu.jit import I32, I64
from opkernels._backends.cpu.translation import features

Vector: TypeAlias = Any  # for annotations
ZERO = np.float32(0)  # A bare 0.0 would be float64.
PIECE = 16  # Every processor can shuffle or stream this many bytes in one instruction.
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


def join(builder: Any, parts: list[Any]) -> Any:
    """Concatenate vectors. Their count must be a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def bytes_in(kind: Any) -> int:
    """Return the size of an LLVM vector type of integers or of float32."""
    return kind.count * getattr(kind.element, "width", 32) // 8


def constant(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return pick(builder, one, one, [0] * lanes)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


# Memory


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    result = VectorType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        return builder.load(builder.bitcast(args[0], kind.as_pointer()), align=1)

    return result(pointer, lanes), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return (types.none(pointer, vector), emit) if pointer.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def load_rows(_: Any, pointer: Any, step: Any, count: Any, lanes: Any) -> Any:
    """Load a tuple of `count` vectors that start `step` elements apart."""
    result = types.UniTuple(VectorType(pointer.dtype, lanes.literal_value), count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result.dtype)
        starts = (row_address(builder, args[0], args[1], i, kind) for i in range(len(result)))
        return context.make_tuple(builder, result, [builder.load(p, align=1) for p in starts])

    return result(pointer, types.int64, count, lanes), emit


@intrinsic
def store_rows(_: Any, pointer: Any, step: Any, vectors: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for i, part in enumerate(cgutils.unpack_tuple(builder, args[2])):
            builder.store(part, row_address(builder, args[0], args[1], i, part.type), align=1)

    return types.none(pointer, types.int64, vectors), emit


def row_address(builder: Any, pointer: Any, step: Any, row: int, kind: Any, column: int = 0) -> Any:
    index = builder.add(builder.mul(step, I64(row)), I64(column))
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


@intrinsic(prefer_literal=True)
def gather(_: Any, pointer: Any, step: Any, lanes: Any, last: Any) -> Any:
    """Load every `step`th element with scalar loads, clamping each index to `last`."""
    result = VectorType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        vector = kind(ir.Undefined)
        for lane in range(kind.count):
            index = builder.mul(args[1], I64(lane))
            index = builder.select(builder.icmp_signed("<", index, args[3]), index, args[3])
            element = builder.load(builder.gep(args[0], [index]))
            vector = builder.insert_element(vector, element, I32(lane))
        return vector

    return result(pointer, types.int64, lanes, types.int64), emit


@intrinsic(prefer_literal=True)
def load_every(_: Any, pointer: Any, step: Any, lanes: Any, count: Any) -> Any:
    """Load every `step`th element into the first `count` lanes. `step` may be negative."""
    result = VectorType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        spare = cgutils.alloca_once_value(builder, kind(None))
        slots = builder.bitcast(spare, kind.element.as_pointer())
        most = I64(kind.count)
        end = builder.select(builder.icmp_signed("<", args[3], most), args[3], most)
        with cgutils.for_range(builder, end) as loop:
            element = builder.load(builder.gep(args[0], [builder.mul(args[1], loop.index)]))
            builder.store(element, builder.gep(slots, [loop.index]))
        return builder.load(spare)

    return result(pointer, types.int64, lanes, types.int64), emit


@intrinsic
def store_every(_: Any, pointer: Any, step: Any, vector: Any, count: Any) -> Any:
    """Store the first `count` lanes to every `step`th element."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = args[2].type
        spare = cgutils.alloca_once(builder, kind)
        builder.store(args[2], spare)
        slots, most = builder.bitcast(spare, kind.element.as_pointer()), I64(kind.count)
        end = builder.select(builder.icmp_signed("<", args[3], most), args[3], most)
        with cgutils.for_range(builder, end) as loop:
            element = builder.load(builder.gep(slots, [loop.index]))
            builder.store(element, builder.gep(args[0], [builder.mul(args[1], loop.index)]))

    return types.none(pointer, types.int64, vector, types.int64), emit


@intrinsic(prefer_literal=True)
def load_part(_: Any, pointer: Any, lanes: Any, count: Any) -> Any:
    """Load only the first `count` lanes, and set the rest to zero."""
    result = VectorType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        address = builder.bitcast(args[0], kind.as_pointer())
        spare = cgutils.alloca_once(builder, kind)
        partial = builder.icmp_signed("<", args[2], I64(kind.count))
        if not _can_mask(result):
            with builder.if_then(partial, likely=False):
                builder.store(kind(None), spare)
                cgutils.raw_memcpy(builder, spare, address, args[2], result.dtype.bitwidth // 8)
            return builder.load(builder.select(partial, spare, address), align=1)
        with builder.if_else(partial, likely=False) as (some, whole):
            with some:
                mask, name = lane_mask(builder, args[2], kind), _masked("load", kind)
                part = call_llvm(builder, name, kind, address, I32(1), mask, kind(None))
                builder.store(part, spare)
            with whole:
                builder.store(builder.load(address, align=1), spare)
        return builder.load(spare)

    return result(pointer, lanes, types.int64), emit


@intrinsic
def store_part(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Store only the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = args[1].type
        address = builder.bitcast(args[0], kind.as_pointer())
        partial = builder.icmp_signed("<", args[2], I64(kind.count))
        if not _can_mask(vector):
            spare = cgutils.alloca_once(builder, kind)
            builder.store(args[1], builder.select(partial, spare, address), align=1)
            with builder.if_then(partial, likely=False):
                cgutils.raw_memcpy(builder, address, spare, args[2], vector.dtype.bitwidth // 8)
            return
        with builder.if_else(partial, likely=False) as (some, whole):
            with some:
                mask, name = lane_mask(builder, args[2], kind), _masked("store", kind)
                call_llvm(builder, name, ir.VoidType(), args[1], address, I32(1), mask)
            with whole:
                builder.store(args[1], address, align=1)

    return (
        (types.none(pointer, vector, types.int64), emit) if pointer.dtype == vector.dtype else None
    )


def _can_mask(vector: VectorType) -> bool:
    """Only AVX-512 can mask narrow elements. Elsewhere, part of a vector goes through the stack."""
    return isinstance(vector.dtype, types.Float) or "avx512bw" in features()


def _masked(access: str, kind: Any) -> str:
    return f"llvm.masked.{access}.v{kind.count}{kind.element.intrinsic_name}.p0"


def lane_mask(builder: Any, count: Any, kind: Any) -> Any:
    """Return a mask of the first `count` lanes."""
    if kind.count > 16 and "avx512bw" in features():  # A comparison would take several registers.
        bits = ir.IntType(kind.count)
        count = call_llvm(builder, "llvm.smax.i64", I64, count, I64(0))
        resize = builder.zext if bits.width > 64 else builder.trunc
        ones = builder.shl(bits(-1), resize(count, bits))
        ones = builder.select(builder.icmp_signed("<", count, I64(bits.width)), ones, bits(0))
        return builder.bitcast(builder.not_(ones), ir.VectorType(ir.IntType(1), kind.count))
    index = ir.VectorType(I32, kind.count)(list(range(kind.count)))
    return builder.icmp_signed(
        "<", index, broadcast(builder, builder.trunc(count, I32), kind.count)
    )


def stream(builder: Any, pointer: Any, vectors: list[Any]) -> None:
    """Emit non-temporal stores of one piece each, to which the pointer must be aligned.

    They bypass the cache, and `end_streaming` must follow the last.
    """
    kind, barrier = ir.VectorType(I32, PIECE // 4), ir.FunctionType(ir.VoidType(), [])
    start, hint = builder.bitcast(pointer, kind.as_pointer()), builder.module.add_metadata([I32(1)])
    words = [builder.bitcast(x, ir.VectorType(I32, bytes_in(x.type) // 4)) for x in vectors]
    parts = ((x, at) for x in words for at in range(0, x.type.count, kind.count))
    # Without the barriers, LLVM would merge these with the plain stores of another branch.
    builder.asm(barrier, "", "~{memory}", [], side_effect=True)
    for i, (x, at) in enumerate(parts):
        part = pick(builder, x, x, range(at, at + kind.count))
        builder.store(part, builder.gep(start, [I64(i)]), PIECE).set_metadata("nontemporal", hint)
    builder.asm(barrier, "", "~{memory}", [], side_effect=True)


@intrinsic
def stream_line(_: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, vector), lambda _, builder, __, args: stream(
        builder, args[0], [args[1]]
    )


@intrinsic
def end_streaming(_: Any) -> Any:
    """Make non-temporal stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), emit


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address, hints = builder.bitcast(args[0], _BYTE_POINTER), map(I32, (0, locality, 1))
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)

        return types.none(pointer), emit

    return prefetch


# These start to fetch a cache line, into L2 or into L1. Any address will do: they never fault.
prefetch, prefetch_to_l1 = _prefetcher(2), _prefetcher(3)


# Arithmetic


@intrinsic(prefer_literal=True)
def splat(_: Any, scalar: Any, lanes: Any) -> Any:
    result = VectorType(types.unliteral(scalar), lanes.literal_value)
    return result(result.dtype, lanes), lambda _, builder, __, args: broadcast(
        builder, args[0], result.lanes
    )


@intrinsic
def fma(_: Any, a: Any, b: Any, total: Any) -> Any:
    """Return a * b + total, in one instruction where the processor has it."""
    name = f"llvm.fmuladd.v{total.lanes}f{total.dtype.bitwidth}"
    return total(total, total, total), lambda _, builder, __, args: call_llvm(
        builder, name, args[0].type, *args
    )


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        while (half := x.type.count // 2) > 0:
            low, high = (pick(builder, x, x, range(i, i + half)) for i in (0, half))
            x = builder.fadd(low, high)
        return builder.extract_element(x, I32(0))

    return vector.dtype(vector), emit


def at_least(vector: Vector, bound: Any) -> Vector:
    """Return the larger of each lane and `bound`. NaN stays NaN."""


def at_most(vector: Vector, bound: Any) -> Vector:
    """Return the smaller of each lane and `bound`. NaN stays NaN."""


def _define(function: Any, instructions: Callable[[Any, Any, Any], Any]) -> None:
    """Overload `function` for two vectors, and for a vector and a scalar, which is broadcast."""

    def typer(a: Any, b: Any) -> Any:
        return a if isinstance(a, VectorType) else None

    type_callable(function)(lambda _: typer)

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (a, b), (vector, other) = args, signature.args
        if other != vector:
            b = broadcast(builder, context.cast(builder, b, other, vector.dtype), vector.lanes)
        return instructions(builder, a, b)


def _where(builder: Any, a: Any, comparison: str, b: Any, then: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), then, a)


def _by_kind(name: str) -> Callable[[Any, Any, Any], Any]:
    def instruction(builder: Any, a: Any, b: Any) -> Any:
        whole = isinstance(a.type.element, ir.IntType)
        return getattr(builder, name if whole else f"f{name}")(a, b)

    return instruction


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), _by_kind(_name))
_define(at_least, lambda code, a, b: _where(code, a, "<", b, b))
_define(at_most, lambda code, a, b: _where(code, a, ">", b, b))
