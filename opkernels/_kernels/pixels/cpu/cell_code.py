"""This module generates the SIMD code of one step: a register of cells, read, converted and stored.

A step takes a tuple with a pointer to its first cell in each input row. It reads whole cells, and
up to `margin` cells on either side.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu import fields
from opkernels._backends.cpu.expression_code import I8, I16, Code
from opkernels._backends.cpu.jit import I64
from opkernels._backends.cpu.shuffles import load_shuffled
from opkernels._backends.cpu.simd import (
    PIECE,
    VectorType,
    bytes_in,
    constant,
    join,
    pick,
    row_address,
    stream,
)
from opkernels._backends.cpu.target import LANES
from opkernels._backends.cpu.translation import features
from opkernels._core.expressions import Value
from opkernels._core.integers import ceil_div
from opkernels._kernels.pixels.cell import Cell, size_of
from opkernels._kernels.pixels.conversion import Conversion


class Step(NamedTuple):
    conversion: Conversion
    cell: Cell
    isa: str

    @property
    def cells(self) -> int:
        return LANES[self.isa] * (1 if self.conversion.dtype.kind == "f" else 2)

    @property
    def margin(self) -> int:
        return max(ceil_div(max(row.before, row.after), row.step) for row in self.cell.inputs)

    def storer(self) -> Any:
        """Return `step(sources, targets, streams)`. The first output row is stored last.

        With `streams`, x86 gives non-temporal stores to the rows that start on a piece.
        """

        @intrinsic
        def step(_: Any, sources: Any, targets: Any, streams: Any) -> Any:
            def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
                rows = zip(cgutils.unpack_tuple(b, args[1]), self._rows(b, args[0]), strict=True)
                for target, vectors in reversed(list(rows)):
                    self._store(b, target, vectors, args[2])

            return types.none(sources, targets, types.boolean), emit

        return step

    def _store(self, b: Any, target: Any, vectors: list[Any], streams: Any) -> None:
        # An array of vectors would be padded if their length is no power of two.
        kind = vectors[0].type
        start = b.bitcast(target, kind.element.as_pointer())

        def store() -> None:
            for i, vector in enumerate(vectors):
                b.store(vector, row_address(b, start, I64(kind.count), i, kind), align=1)

        if self.isa not in ("avx2", "avx512") or bytes_in(kind) % PIECE:
            return store()
        is_aligned = cgutils.is_null(b, b.and_(b.ptrtoint(start, I64), I64(PIECE - 1)))
        with b.if_else(b.and_(streams, is_aligned)) as (streamed, cached):
            with streamed:
                stream(b, start, vectors)
            with cached:
                store()

    def evaluator(self, lanes: int) -> Any:
        """Return `step(sources)`, which gives the output rows' samples as vectors of `lanes`."""
        samples = self.cells * sum(row.step for row in self.cell.outputs)
        vector = VectorType(from_dtype(self.conversion.result.numpy), lanes)
        result = types.UniTuple(vector, samples // lanes)

        @intrinsic
        def step(_: Any, sources: Any) -> Any:
            def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
                element, parts = context.get_value_type(vector.dtype), []
                for x in (x for row in self._rows(builder, args[0]) for x in row):
                    count = x.type.count * (2 if (x.type.element, element) == (I16, I8) else 1)
                    x, size = builder.bitcast(x, ir.VectorType(element, count)), min(count, lanes)
                    parts += [
                        pick(builder, x, x, range(i, i + size)) for i in range(0, count, size)
                    ]
                each = len(parts) // len(result)
                joined = [join(builder, parts[i : i + each]) for i in range(0, len(parts), each)]
                return context.make_tuple(builder, result, joined)

            return result(sources), emit

        return step

    def _rows(self, b: Any, sources: Any) -> list[list[Any]]:
        """Emit the formula, and return each output row as vectors in the order of memory."""
        if self._only_moves:
            return [self._moved(b, b.extract_value(sources, 0))]
        pointers = zip(self.cell.inputs, cgutils.unpack_tuple(b, sources), strict=False)
        rows = {(row.plane, row.offset): (row.step, pointer) for row, pointer in pointers}

        @functools.cache
        def loaded(plane: int, offset: int, neighbour: int) -> list[Any]:
            step, pointer = rows[plane, offset]
            return self._samples(b, b.gep(pointer, [I64(neighbour * step)]), step)

        def leaf(sample: Value) -> Any:
            plane, offset, index = sample.setting
            neighbour, index = divmod(index, rows[plane, offset][0])
            return loaded(plane, offset, neighbour)[index]

        code = Code(b, self.isa, self.conversion.dtype.kind != "f", leaf)
        return [self._in_memory(code, results) for results in self.cell.results]

    @property
    def _only_moves(self) -> bool:
        c, cell = self.conversion, self.cell
        is_plain = c.dtype == c.result and not (c.src.x_shift or c.dst.x_shift)
        has_one_row = len(cell.inputs) == len(cell.outputs) == 1
        return is_plain and has_one_row and not any(x.operands for x in cell.results[0])

    def _moved(self, b: Any, pointer: Any) -> list[Any]:
        """One shuffle replaces the reader, the transform and the writer."""
        c, step = self.conversion, self.cell.inputs[0].step
        picks = [x.setting[2] if x.op == "sample" else None for x in self.cell.results[0]]
        order = [None if at is None else i * step + at for i in range(self.cells) for at in picks]
        size, register = c.dtype.itemsize, 4 * LANES[self.isa]
        permutes_all = self.isa == "avx512" and (size > 1 or "avx512vbmi" in features())
        piece = register if permutes_all else PIECE
        white = c.dst.white(c.result)
        return load_shuffled(b, pointer, order, white, piece // size, register // piece)

    def _samples(self, b: Any, pointer: Any, step: int) -> list[Any]:
        """Return a register for each sample of a cell. Bytes are loaded as pairs."""
        size = self.conversion.dtype.itemsize
        kind = ir.VectorType(ir.FloatType() if size == 4 else I16, self.cells)
        if size > 1:
            return fields.load_fields(b, self.isa, pointer, kind, step)
        if step == 1:
            address = b.bitcast(pointer, ir.VectorType(I8, self.cells).as_pointer())
            return [b.zext(b.load(address, align=1), kind)]
        pairs = fields.load_fields(b, self.isa, pointer, kind, step // 2)
        return [y for x in pairs for y in (b.and_(x, constant(x, 255)), b.lshr(x, constant(x, 8)))]

    def _in_memory(self, code: Code, results: tuple[Value, ...]) -> list[Any]:
        b, size = code.builder, self.conversion.result.itemsize
        if size == 4:
            return fields.interleaved(b, self.isa, [code.wide(x)[0] for x in results])
        words = [code.words(x, signed=size == 1) for x in results]
        if size == 2:
            return fields.interleaved(b, self.isa, words)
        if len(words) == 1:
            return [code.saturated(words[0], 8)]
        order = [i // 16 * 16 + i % 16 // 2 + i % 2 * 8 for i in range(2 * self.cells)]
        pairs = (code.packed(words[i : i + 2], signed=False) for i in range(0, len(words), 2))
        return fields.interleaved(
            b, self.isa, [b.bitcast(pick(b, x, x, order), words[0].type) for x in pairs]
        )


def cell_width(c: Conversion) -> int:
    """Return the width of the cells that a step takes. Pairs of bytes fill 16-bit lanes."""
    return 2 if 1 in (c.dtype.itemsize, c.result.itemsize) else size_of(c)[1]
