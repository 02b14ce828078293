"""These CPU kernels run byte ops.

Tiling: `along_rows` applies the op to whole vectors of a row, and a row's last vector overlaps the
one before. `transposed` takes squares of 16×16 bytes, or 16 pixels of a picture's three planes.

Contract: abi.py defines the arguments. The buffers are the workspace and then each view's array.
The kernels read and write only the copy's elements.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu import bytes as b
from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.lanes import divide
from opkernels._backends.cpu.shuffles import interleave, transpose
from opkernels._backends.cpu.simd import (
    Vector,
    load,
    load_every,
    load_part,
    splat,
    store,
    store_part,
)
from opkernels._core.dtypes import UINT8, DType
from opkernels._kernels.strided.cpu.abi import Arguments
from opkernels._kernels.strided.cpu.kernel import in_blocks

SIDE = 16


def _function(isa: str, name: str, dst: DType, last: DType) -> Any:
    """Return the op as a helper. `last` is the dtype of the last source, which may be the first."""
    widen, narrow = widening(isa, last), narrowing(isa, dst)

    def copy(x: Vector, y: Vector, a: Arguments) -> Vector:
        return x

    def lookup(x: Vector, y: Vector, a: Arguments) -> Vector:
        return b.looked_up(a.table, x)

    def add(x: Vector, y: Vector, a: Arguments) -> Vector:
        return b.added(b.centred(x, a.constants.floats[0]), y, a.constants)

    def multiply(x: Vector, y: Vector, a: Arguments) -> Vector:
        c = a.constants
        return b.rounded(b.centred(x, c.floats[0]) * b.centred(y, c.floats[2]) * c.floats[1], c)

    def quantise(x: Vector, y: Vector, a: Arguments) -> Vector:
        return b.rounded(divide(widen(x), splat(a.constants.floats[1], x.lanes)), a.constants)

    def dequantise(x: Vector, y: Vector, a: Arguments) -> Vector:
        return narrow(b.centred(x, a.constants.floats[0]) * a.constants.floats[1])

    functions = copy, lookup, add, multiply, quantise, dequantise
    return rowwise(next(each for each in functions if each.__name__ == name))


def along_rows(isa: str, name: str, dst: DType, last: DType, lanes: int) -> Callable[..., None]:
    apply, is_binary = _function(isa, name, dst, last), name in ("add", "multiply")
    result, first, second = (t.storage for t in (dst, UINT8 if is_binary else last, last))
    view = 1 + is_binary

    @inline
    def read(row: Any, x: int, step: int, count: int) -> Vector:
        if step == 1:
            return load_part(row + x, lanes, count)
        if step == 0:
            return splat(row[0], lanes)
        return load_every(row + x * step, step, lanes, count)

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        x_step, y_step = a.column_steps[1], a.column_steps[view]
        xs, ys = pointer_to(first, arrays[1]) + at[1], pointer_to(second, arrays[view]) + at[view]
        results = pointer_to(result, arrays[0]) + at[0]
        result_pitch, x_pitch, y_pitch = a.row_steps[0], a.row_steps[1], a.row_steps[view]
        for _ in range(height):
            if x_step == y_step == 1 and width >= lanes:
                for start in range(0, width, lanes):
                    i = min(start, width - lanes)
                    store(results + i, apply(load(xs + i, lanes), load(ys + i, lanes), a))
            else:
                for i in range(0, width, lanes):
                    x, y = read(xs, i, x_step, width - i), read(ys, i, y_step, width - i)
                    store_part(results + i, apply(x, y, a), width - i)
            results, xs, ys = results + result_pitch, xs + x_pitch, ys + y_pitch

    return in_blocks(block)


def transposed(isa: str, name: str, dst: DType, last: DType) -> Callable[..., None]:
    apply, result, source = _function(isa, name, dst, last), dst.storage, last.storage
    # The square is transposed while it is bytes.
    unchanged = _function(isa, "copy", dst, last)
    before, after = (apply, unchanged) if dst == UINT8 else (unchanged, apply)

    @rowwise
    def read(i: int, first: Any, step: int, columns: int, count: int, a: Arguments) -> Vector:
        x = load_part(first + min(i, columns - 1) * step, SIDE, count)
        return before(x, x, a)

    @rowwise
    def write(line: Vector, i: int, first: Any, lines: int, count: int, a: Arguments) -> None:
        if i < lines:
            store_part(first + i * a.row_steps[0], after(line, line, a), count)

    @inline
    def block(arrays: Longs, a: Arguments, at: Longs, height: int, width: int) -> None:
        src, results = pointer_to(source, arrays[1]) + at[1], pointer_to(result, arrays[0]) + at[0]
        step, pitch = a.column_steps[1], a.row_steps[0]
        for top in range(0, height, SIDE):
            y = max(min(top, height - SIDE), 0)
            if width == pitch == 3 and height >= SIDE:
                planes = read(rows(3), src + y, step, 3, SIDE, a)
                store(results + 3 * y, interleave(after(planes, planes, a)))
                continue
            for left in range(0, width, SIDE):
                x = max(min(left, width - SIDE), 0)
                square = read(rows(SIDE), src + (x * step + y), step, width - x, height - y, a)
                corner = results + (y * pitch + x)
                write(transpose(square), rows(SIDE), corner, height - y, width - x, a)

    return in_blocks(block)
