"""These emitters move records between memory and registers that each hold one field of them.

A record has `count` fields of 16 or 32 bits. LLVM finds good code for most counts. For three, x86
needs only one permutation for each field and some blends, since 3 and a register's lanes are
coprime. AVX2 is slow to permute across pieces, so there each piece has records of its own.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from opkernels._backends.cpu.jit import I64
from opkernels._backends.cpu.simd import PIECE, join, pick


def load_fields(builder: Any, isa: str, pointer: Any, kind: Any, count: int) -> list[Any]:
    """Load `kind.count` records, and return a register of `kind` for each field."""
    b, n = builder, kind.count
    if count > 4:  # These are pairs of shorter records.
        halves = pointer, b.gep(b.bitcast(pointer, kind.as_pointer()), [I64(count // 2)])
        parts = list(
            zip(*(load_fields(b, isa, at, kind, count // 2) for at in halves), strict=True)
        )
        return [pick(b, x, y, range(odd, 2 * n, 2)) for odd in (0, 1) for x, y in parts]
    if not (block := _block(isa, kind)) or count == 1:
        whole = b.load(
            b.bitcast(pointer, ir.VectorType(kind.element, count * n).as_pointer()), align=1
        )
        return [pick(b, whole, whole, range(field, count * n, count)) for field in range(count)]
    part, blocks = ir.VectorType(kind.element, block), range(n // block)
    start = b.bitcast(pointer, part.as_pointer())
    registers = [
        join(b, [b.load(b.gep(start, [I64(j * count + i)]), align=1) for j in blocks])
        for i in range(count)
    ]
    if count != 3:
        return _unzipped(b, registers, block)
    fields = []
    for field in range(3):
        blend = _blended(b, registers, [(field - i) * block % 3 for i in range(block)])
        fields.append(_within(b, blend, blend, [(3 * i + field) % block for i in range(block)]))
    return fields


def interleaved(builder: Any, isa: str, fields: Sequence[Any]) -> list[Any]:
    """Return vectors that hold the records of these fields, in the order of memory."""
    b, count, n = builder, len(fields), fields[0].type.count
    if count > 4:
        pairs = list(zip(fields[: count // 2], fields[count // 2 :], strict=True))
        zips = ([at + i // 2 + i % 2 * n for i in range(n)] for at in (0, n // 2))
        halves = ([pick(b, x, y, order) for x, y in pairs] for order in zips)
        return [vector for half in halves for vector in interleaved(b, isa, half)]
    if not (block := _block(isa, fields[0].type)) or count == 1:
        whole = join(b, [*fields, *fields[: count == 3]])
        return [pick(b, whole, whole, (i // count + i % count * n for i in range(count * n)))]
    if count == 3:
        third = pow(3, -1, block)
        spread = [
            _pinned(b, _within(b, x, x, [(i - field) * third % block for i in range(block)]))
            for field, x in enumerate(fields)
        ]
        registers = [
            _blended(b, spread, [(part * block + i) % 3 for i in range(block)]) for part in range(3)
        ]
    else:
        registers = _zipped(b, list(fields), block)
    spans = (range(at, at + block) for at in range(0, n, block))
    return [pick(b, x, x, span) for span in spans for x in registers]


def _block(isa: str, kind: Any) -> int:
    """Return how many lanes one instruction can permute, or 0 to leave it all to LLVM."""
    if isa == "avx2":
        return PIECE // (2 if kind.element == ir.IntType(16) else 4)
    return kind.count if isa == "avx512" else 0


def _within(builder: Any, x: Any, y: Any, order: Sequence[int]) -> Any:
    """Shuffle each block alike. An index past the block's end is in y."""
    n, block = x.type.count, len(order)
    lanes = (at + i % block + i // block * n for at in range(0, n, block) for i in order)
    return pick(builder, x, y, lanes)


def _blended(builder: Any, three: Sequence[Any], owners: Sequence[int]) -> Any:
    result = three[0]
    for which in (1, 2):
        order = [i + len(owners) * (owner == which) for i, owner in enumerate(owners)]
        result = _pinned(builder, _within(builder, result, three[which], order))
    return result


def _zipped(builder: Any, registers: list[Any], block: int) -> list[Any]:
    """Interleave two or four registers within blocks. The second round moves pairs of lanes."""

    def zips(pair: Sequence[Any], unit: int) -> list[Any]:
        x, y = pair
        order = [i // (2 * unit) * unit + i % unit + i // unit % 2 * block for i in range(block)]
        return [_within(builder, x, y, [at + i for i in order]) for at in (0, block // 2)]

    if len(registers) == 2:
        return zips(registers, 1)
    first, second = ([_pinned(builder, x) for x in zips(registers[i : i + 2], 1)] for i in (0, 2))
    return [x for pair in zip(first, second, strict=True) for x in zips(pair, 2)]


def _unzipped(builder: Any, registers: list[Any], block: int) -> list[Any]:
    """This is the inverse of `_zipped`."""

    def unzips(pair: Sequence[Any], unit: int) -> list[Any]:
        x, y = pair
        order = [i // unit * 2 * unit + i % unit for i in range(block)]
        return [_within(builder, x, y, [at + i for i in order]) for at in (0, unit)]

    if len(registers) == 2:
        return unzips(registers, 1)
    first, second = ([_pinned(builder, x) for x in unzips(registers[i : i + 2], 2)] for i in (0, 2))
    return [x for pair in zip(first, second, strict=True) for x in unzips(pair, 1)]


def _pinned(builder: Any, x: Any) -> Any:
    """Return `x`, hidden from LLVM, which would merge cheap shuffles into dearer ones."""
    return builder.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=False)
