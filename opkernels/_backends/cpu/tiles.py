"""This module gives CPU kernels the tiles of Intel's matrix unit, AMX.

A tile is a register of 16 rows by 64 bytes. Instructions name their tiles, so the register's number
is part of a tile's type, and LLVM allocates nothing. Emulated tiles live on the stack and are
multiplied with ordinary vectors, which lets any processor check a kernel.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from opkernels._backends.cpu.jit import I32, I64
from opkernels._backends.cpu.simd import broadcast, call_llvm, constant
from opkernels._backends.cpu.target import TILE_BYTES, TILE_ROW_BYTES, TILE_ROWS

Tile: TypeAlias = Any  # for annotations
REGISTERS = 8
_I8 = ir.IntType(8)
_BYTES, _ROW = _I8.as_pointer(), ir.VectorType(I32, TILE_ROW_BYTES // 4)
_FLOATS = ir.VectorType(ir.FloatType(), _ROW.count)
# This configuration selects palette 1, and gives every register its full size.
_CONFIGURATION = (
    b"\1".ljust(16, b"\0")
    + (TILE_ROW_BYTES.to_bytes(2, "little") * REGISTERS).ljust(32, b"\0")
    + (bytes([TILE_ROWS]) * REGISTERS).ljust(16, b"\0")
)


class TileType(types.Type):
    """An emulated tile's value is its address. A real one's is that of the saved configuration."""

    def __init__(self, number: int, emulated: bool) -> None:
        self.number, self.emulated = number, emulated
        super().__init__(name=f"{'emulated ' * emulated}tile {number}")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, _BYTES)


@intrinsic(prefer_literal=True)
def claim_tiles(_: Any, emulated: Any) -> Any:
    """Configure the thread's eight tiles, and return them. `release_tiles` must follow."""
    result = types.Tuple([TileType(n, bool(emulated.literal_value)) for n in range(REGISTERS)])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if emulated.literal_value:
            spaces = [cgutils.alloca_once(builder, _ROW, TILE_ROWS) for _ in range(REGISTERS)]
            return context.make_tuple(builder, result, [builder.bitcast(s, _BYTES) for s in spaces])
        saved = builder.bitcast(cgutils.alloca_once(builder, _ROW), _BYTES)
        wanted = context.insert_const_bytes(builder.module, _CONFIGURATION)
        _instruction(builder, "sttilecfg", saved)
        _instruction(builder, "ldtilecfg", builder.bitcast(wanted, _BYTES))
        return context.make_tuple(builder, result, [saved] * REGISTERS)

    return result(emulated), emit


@intrinsic
def release_tiles(_: Any, tiles: Any) -> Any:
    """Restore the thread's earlier configuration, which another library may still rely on.

    If there was none, this frees the tiles, so that the system need not save them.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not tiles[0].emulated:
            _instruction(builder, "ldtilecfg", builder.extract_value(args[0], 0))

    return types.none(tiles), emit


@intrinsic
def zero_tile(_: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if tile.emulated:
            cgutils.memset(builder, args[0], I64(TILE_BYTES), 0)
        else:
            _instruction(builder, "tilezero", _I8(tile.number))

    return types.none(tile), emit


def _mover(name: str, stores: bool) -> Any:
    @intrinsic
    def move(_: Any, tile: Any, pointer: Any, pitch: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            start = builder.bitcast(args[1], _BYTES)
            step = builder.mul(args[2], I64(pointer.dtype.bitwidth // 8))
            if not tile.emulated:
                _instruction(builder, name, _I8(tile.number), start, step)
                return
            with cgutils.for_range(builder, I64(TILE_ROWS)) as loop:
                inside = _row(builder, args[0], I64(TILE_ROW_BYTES), loop.index)
                outside = _row(builder, start, step, loop.index)
                source, target = (inside, outside) if stores else (outside, inside)
                builder.store(builder.load(source, align=1), target, align=1)

        return types.none(tile, pointer, types.int64), emit

    return move


# Each takes (tile, pointer, pitch), and moves rows that start `pitch` elements apart. Rows that
# cross cache lines take twice as long.
load_tile, store_tile = _mover("tileloadd64", False), _mover("tilestored64", True)


def tile_product(of_bytes: bool) -> Any:
    """Return the helper `multiply(total, a, b)`, which adds a matrix product to the tile `total`.

    A row of `a` is 16 words along the depth, and row k of `b` has word k of each of 16 columns. A
    word is two bfloat16, with sums in float32. Subnormal operands and sums count as zero. With
    `of_bytes`, a word is four uint8 in `a` and four int8 in `b`, with sums in int32.
    """

    @intrinsic
    def multiply(_: Any, total: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            if total.emulated:
                builder.call(_emulated_product(builder.module, of_bytes), args)
            else:
                numbers = (_I8(tile.number) for tile in (total, a, b))
                _instruction(builder, "tdpbusd" if of_bytes else "tdpbf16ps", *numbers)

        return types.none(total, a, b), emit

    return multiply


def _instruction(builder: Any, name: str, *operands: Any) -> None:
    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _row(builder: Any, start: Any, pitch: Any, row: Any) -> Any:
    return builder.bitcast(builder.gep(start, [builder.mul(pitch, row)]), _ROW.as_pointer())


def _emulated_product(module: Any, of_bytes: bool) -> Any:
    """Return a function that multiplies emulated tiles. Inlining it would slow the compiler."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTES] * 3)
    function = cgutils.get_or_insert_function(module, kind, f"tile_product_{of_bytes}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder, pitch = ir.IRBuilder(function.append_basic_block()), I64(TILE_ROW_BYTES)
        total, a, b = function.args
        with cgutils.for_range(builder, I64(TILE_ROWS)) as loop:
            words = builder.bitcast(_row(builder, a, pitch, loop.index), I32.as_pointer())
            factors = [
                (
                    broadcast(builder, builder.load(builder.gep(words, [I64(k)])), _ROW.count),
                    builder.load(_row(builder, b, pitch, I64(k))),
                )
                for k in range(TILE_ROWS)
            ]
            row, add = _row(builder, total, pitch, loop.index), _bytes if of_bytes else _bfloats
            builder.store(add(builder, builder.load(row), factors), row)
        builder.ret_void()
    return function


def _bytes(builder: Any, total: Any, factors: list[tuple[Any, Any]]) -> Any:
    for a, b in factors:
        for byte in range(4):
            x, y = (builder.shl(word, constant(word, 8 * byte)) for word in (a, b))
            x, y = builder.lshr(x, constant(x, 24)), builder.ashr(y, constant(y, 24))
            total = builder.add(total, builder.mul(x, y))
    return total


def _bfloats(builder: Any, total: Any, factors: list[tuple[Any, Any]]) -> Any:
    """Sum the even and the odd products apart, and then add them to `total`, as the unit does."""

    def flushed(value: Any) -> Any:
        bits = builder.bitcast(value, _ROW)
        is_tiny = cgutils.is_null(builder, builder.and_(bits, constant(bits, 0x7F800000)))
        return builder.bitcast(builder.select(is_tiny, _ROW(None), bits), _FLOATS)

    sums = []
    for shift in (16, 0):
        part = _FLOATS(None)
        for words in factors:
            shifted = (builder.shl(word, constant(word, shift)) for word in words)
            x, y = (flushed(builder.and_(word, constant(word, -1 << 16))) for word in shifted)
            part = call_llvm(builder, f"llvm.fmuladd.v{_ROW.count}f32", _FLOATS, x, y, part)
        sums.append(flushed(part))
    return builder.bitcast(flushed(builder.fadd(flushed(total), builder.fadd(*sums))), _ROW)
