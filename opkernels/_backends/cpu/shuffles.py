"""These kernel helpers shuffle and transpose vectors.

A piece is an aligned 16-byte part of a vector. Shuffles within pieces are fast on every processor.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.jit import I64
from opkernels._backends.cpu.simd import PIECE, VectorType, bytes_in, join, pick, row_address


@intrinsic(prefer_literal=True)
def deinterleave(_: Any, vector: Any, ways: Any) -> Any:
    """Split (a0, b0, a1, b1, ...) into the tuple (a, b), or likewise into any number of ways."""
    count = ways.literal_value
    result = types.UniTuple(VectorType(vector.dtype, vector.lanes // count), count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [
            pick(builder, args[0], args[0], range(i, vector.lanes, count)) for i in range(count)
        ]
        return context.make_tuple(builder, result, parts)

    return result(vector, ways), emit


@intrinsic
def interleave(_: Any, vectors: Any) -> Any:
    """Interleave up to four vectors. This is the inverse of `deinterleave`."""
    count, lanes = len(vectors), vectors.dtype.lanes

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = (cgutils.unpack_tuple(builder, args[0]) * 4)[:4]
        if count > 2:
            a, b = pick(builder, a, b, range(2 * lanes)), pick(builder, c, d, range(2 * lanes))
        return pick(builder, a, b, (v * lanes + i for i in range(lanes) for v in range(count)))

    return VectorType(vectors.dtype.dtype, count * lanes)(vectors), emit


@intrinsic(prefer_literal=True)
def split(_: Any, vector: Any, lanes: Any) -> Any:
    """Split a vector into a tuple of shorter ones. Only power-of-two widths stay in registers."""
    n = lanes.literal_value
    result = types.UniTuple(VectorType(vector.dtype, n), vector.lanes // n)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        spans = (range(i, i + n) for i in range(0, vector.lanes, n))
        return context.make_tuple(
            builder, result, [pick(builder, args[0], args[0], s) for s in spans]
        )

    return result(vector, lanes), emit


@intrinsic
def joined(_: Any, low: Any, high: Any) -> Any:
    return VectorType(low.dtype, 2 * low.lanes)(low, low), lambda _, builder, __, args: join(
        builder, list(args)
    )


def load_shuffled(
    builder: Any, pointer: Any, order: Sequence[int | None], spare: float, piece: int, pieces: int
) -> list[Any]:
    """Emit the loads of `pointer[order]`, as vectors that have `pieces` of `piece` elements.

    A None in `order` gives the value `spare`. Shuffles that cross pieces are slow, and loads are
    not. So each piece of the result loads its own part of the source. Nothing is read past the
    piece that holds the last element in `order`.
    """
    b, part = builder, ir.VectorType(pointer.type.pointee, piece)
    kind = ir.VectorType(part.element, piece * pieces)
    bits = ir.VectorType(ir.IntType(8 * bytes_in(part) // piece), kind.count)
    last = max(i for i in order if i is not None) // piece * piece

    def vector(wanted: list[int | None]) -> Any:
        parts = (wanted[at : at + piece] for at in range(0, kind.count, piece))
        lows = [min(i for i in each if i is not None) for each in parts]
        result = b.bitcast(kind([spare * (i is None) for i in wanted]), bits)
        while set(wanted) != {None}:
            starts, lows = [min(low, last) for low in lows], [low + piece for low in lows]
            lanes = [kind.count] * kind.count  # This index selects a zero.
            for lane, i in enumerate(wanted):
                if i is not None and 0 <= (at := i - starts[lane // piece]) < piece:
                    lanes[lane], wanted[lane] = lane // piece * piece + at, None
            loaded = [b.load(row_address(b, pointer, I64(at), 1, part), align=1) for at in starts]
            result = b.or_(result, b.bitcast(pick(b, join(b, loaded), kind(None), lanes), bits))
        return b.bitcast(result, kind)

    return [vector(list(order[at : at + kind.count])) for at in range(0, len(order), kind.count)]


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """Transpose a tuple of n vectors of n lanes."""
    n = len(square)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = cgutils.unpack_tuple(builder, args[0])
        for bit in (1 << power for power in range(n.bit_length() - 1)):
            if n * square.dtype.dtype.bitwidth <= 8 * PIECE:
                # Each row fits in one piece, so zip the first half of the rows with the second.
                zips = [[start + i // 2 + i % 2 * n for i in range(n)] for start in (0, n // 2)]
                lines = [
                    pick(builder, lines[i // 2], lines[(i + n) // 2], zips[i % 2]) for i in range(n)
                ]
                continue
            for top in (i for i in range(n) if not i & bit):  # Swap ever larger blocks.
                a, b = lines[top], lines[top + bit]
                lines[top] = pick(builder, a, b, (n + i - bit if i & bit else i for i in range(n)))
                lines[top + bit] = pick(
                    builder, a, b, (n + i if i & bit else i + bit for i in range(n))
                )
        return context.make_tuple(builder, square, lines)

    return square(square), emit


@intrinsic(prefer_literal=True)
def load_transposed(_: Any, pointer: Any, step: Any, rows: Any, columns: Any) -> Any:
    """Load the columns of a matrix whose rows start `step` elements apart.

    `rows` and `columns` must be multiples of the elements in a piece. The loads move whole pieces
    into place, so no shuffle has to cross pieces.
    """
    n, width = rows.literal_value, 8 * PIECE // pointer.dtype.bitwidth
    result = types.UniTuple(VectorType(pointer.dtype, n), columns.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        piece = ir.VectorType(context.get_value_type(pointer.dtype), width)

        def read(row: int, column: int) -> Any:
            return builder.load(row_address(builder, args[0], args[1], row, piece, column), align=1)

        vectors = []
        for left in range(0, len(result), width):
            pieces = ([read(row, left) for row in range(i, n, width)] for i in range(width))
            vectors += transposed_pieces(builder, [join(builder, line) for line in pieces])
        return context.make_tuple(builder, result, vectors)

    return result(pointer, types.int64, rows, columns), emit


@intrinsic
def store_transposed(_: Any, pointer: Any, step: Any, columns: Any) -> Any:
    """Store the columns of a square of 32-bit numbers. This is the inverse of `load_transposed`."""
    n = len(columns)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = cgutils.unpack_tuple(builder, args[2])
        for left in range(0, n, 4):
            for i, line in enumerate(transposed_pieces(builder, vectors[left : left + 4])):
                for top in range(0, n, 4):
                    piece = pick(builder, line, line, range(top, top + 4))
                    address = row_address(builder, args[0], args[1], top + i, piece.type, left)
                    builder.store(piece, address, align=1)

    return types.none(pointer, types.int64, columns), emit


def transposed_pieces(builder: Any, lines: list[Any]) -> list[Any]:
    """Transpose each of the squares that lie side by side in `lines`, by repeated zips."""
    n, side = lines[0].type.count, len(lines)
    zips = [
        [at + start + i // 2 + i % 2 * n for at in range(0, n, side) for i in range(side)]
        for start in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
        lines = [pick(builder, a, b, order) for a, b in pairs for order in zips]
    return lines
