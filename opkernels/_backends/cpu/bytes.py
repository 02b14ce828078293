"""These kernel helpers do the arithmetic of `_core/quantised.py` on vectors."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu.abi import ByteConstants
from opkernels._backends.cpu.elementary import ROUNDER
from opkernels._backends.cpu.jit import I32, I64, inline
from opkernels._backends.cpu.lanes import instructions
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.simd import (
    PIECE,
    Vector,
    VectorType,
    broadcast,
    call_llvm,
    constant,
    fma,
    join,
    pick,
    splat,
)
from opkernels._backends.cpu.translation import features

I8 = ir.IntType(8)
_ROUNDER = np.float32(ROUNDER)

# These two are x86's own minimum and maximum, so NaN gives the bound.
_no_less = instructions(lambda b, x, bound: b.select(b.fcmp_ordered(">", x, bound), x, bound))
_no_more = instructions(lambda b, x, bound: b.select(b.fcmp_ordered("<", x, bound), x, bound))
greater = instructions(lambda b, x, y: b.select(b.icmp_unsigned(">", x, y), x, y))


@inline
def centred(raw: Vector, zero_point: Any) -> Vector:
    return convert(raw, np.float32) - zero_point


@inline
def _clamped(values: Vector, c: ByteConstants) -> Vector:
    values = _no_less(values, splat(c.floats[4], values.lanes))
    return _no_more(values, splat(c.floats[5], values.lanes))


@inline
def rounded(values: Vector, c: ByteConstants) -> Vector:
    """Apply the `Rounding`, and return bytes."""
    return _packed(_clamped(values, c), c.zero_point)


@inline
def rounded_and_centred(values: Vector, c: ByteConstants, zero_point: Any) -> Vector:
    """Return `centred(rounded(values, c), zero_point)`, without leaving float32."""
    return _clamped(values, c) + _ROUNDER - (_ROUNDER + zero_point - np.float32(c.zero_point))


@inline
def added(x: Vector, y: Vector, c: ByteConstants) -> Vector:
    """Return `Arithmetic.add`, for an `x` that is already centred."""
    return rounded(fma(x, splat(c.floats[1], x.lanes), y_term(y, c)), c)


@inline
def y_term(y: Vector, c: ByteConstants) -> Vector:
    return centred(y, c.floats[2]) * c.floats[3]


def _register_bytes() -> int:
    """Return the width of x86's widest byte instructions, or 0 on any other processor."""
    return 64 if "avx512bw" in features() else 32 if "avx2" in features() else 0


def _parts(b: Any, x: Any, lanes: int) -> list[Any]:
    return [pick(b, x, x, range(i, i + lanes)) for i in range(0, x.type.count, lanes)]


@intrinsic
def _packed(_: Any, values: Any, zero_point: Any) -> Any:
    """Round floats to integers, and add a zero point that makes them bytes."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        lanes, size = values.lanes, _register_bytes()
        words = b.bitcast(b.fadd(args[0], constant(args[0], ROUNDER)), ir.VectorType(I32, lanes))
        if lanes == size == 64 and "avx512vbmi" in features():
            # Two permutations collect the low bytes, where LLVM would take eleven instructions.
            order = ir.VectorType(I8, 64)([4 * (i % 32) for i in range(64)])
            a, c, d, e = _parts(b, b.bitcast(words, ir.VectorType(I8, 256)), 64)
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            low, high = (call_llvm(b, name, order.type, x, order, y) for x, y in ((a, c), (d, e)))
            low_bytes = pick(b, low, high, [*range(32), *range(96, 128)])
        else:
            low_bytes = b.trunc(words, ir.VectorType(I8, lanes))
        return b.add(low_bytes, broadcast(b, b.trunc(args[1], I8), lanes))

    return VectorType(types.uint8, values.lanes)(values, types.int64), emit


@intrinsic
def looked_up(_: Any, table: Any, indices: Any) -> Any:
    """Look bytes up in a table that `abi.byte_table` made."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        def piece(start: int, size: int) -> Any:
            kind = ir.VectorType(I8, size).as_pointer()
            return b.load(b.bitcast(b.gep(args[0], [I64(start)]), kind), align=1)

        x, lanes, size = args[1], indices.lanes, _register_bytes()
        if "avx512vbmi" in features():
            look, size = _by_permutations, 64
        elif size:
            look, size = _by_shuffles, max(min(size, lanes), PIECE)
        elif "neon" in features():
            look, size = _by_table_instructions, PIECE
        else:
            look, size = _one_by_one, lanes
        wide = pick(b, x, x, [i % lanes for i in range(max(size, lanes))])
        found = join(b, [look(b, piece, part) for part in _parts(b, wide, size)])
        return pick(b, found, found, range(lanes))

    return indices(table, indices), emit


def _by_permutations(b: Any, piece: Any, x: Any) -> Any:
    name = "llvm.x86.avx512.vpermi2var.qi.512"
    low, high = (call_llvm(b, name, x.type, piece(i, 64), x, piece(i + 64, 64)) for i in (0, 128))
    return b.select(b.icmp_signed("<", x, constant(x, 0)), high, low)


def _by_shuffles(b: Any, piece: Any, x: Any) -> Any:
    """Look up each half of the table in eight shuffles.

    A shuffle gives 0 for a negative index. Each piece of the differences is read with indices that
    are 16 less than the last's, so the pieces up to an index's own add up to its entry.
    """
    lanes, found = x.type.count, []
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[lanes]
    for half, indices in enumerate((x, b.xor(x, constant(x, -128)))):
        for i in range(8):
            entries = piece(256 + 128 * half + PIECE * i, PIECE)
            entries = pick(b, entries, entries, [lane % PIECE for lane in range(lanes)])
            found.append(call_llvm(b, f"llvm.x86.{name}", x.type, entries, indices))
            indices = call_llvm(b, f"llvm.ssub.sat.v{lanes}i8", x.type, indices, constant(x, PIECE))
    return functools.reduce(b.xor, found)


def _by_table_instructions(b: Any, piece: Any, x: Any) -> Any:
    found = constant(x, 0)
    for start in range(0, 256, 64):
        registers = [piece(start + i, PIECE) for i in range(0, 64, PIECE)]
        indices = b.sub(x, constant(x, start))
        found = call_llvm(b, "llvm.aarch64.neon.tbx4.v16i8", x.type, found, *registers, indices)
    return found


def _one_by_one(b: Any, piece: Any, x: Any) -> Any:
    table, found = piece(0, 256), x
    for lane in map(I32, range(x.type.count)):
        entry = b.extract_element(table, b.zext(b.extract_element(x, lane), I32))
        found = b.insert_element(found, entry, lane)
    return found
