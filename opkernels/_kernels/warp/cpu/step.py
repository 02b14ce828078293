"""This module generates the SIMD code that warps one register of pixels."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from opkernels._backends.cpu.expression_code import Code
from opkernels._backends.cpu.jit import I32, I64
from opkernels._backends.cpu.shuffles import transposed_pieces
from opkernels._backends.cpu.simd import broadcast, call_llvm, join, pick
from opkernels._core.expressions import Value
from opkernels._core.integers import ceil_div
from opkernels._kernels.warp.problem import Build
from opkernels._kernels.warp.traced import traced


def stepper(build: Build, isa: str) -> Any:
    """Return `step(planes, pitches, size, matrix, levels, point, fills)`, which gives the channels.

    Its lanes take the general case together, unless all are inside or all are far outside.
    """
    formula = traced(build)

    @intrinsic
    def step(
        _: Any,
        planes: Any,
        pitches: Any,
        size: Any,
        matrix: Any,
        levels: Any,
        point: Any,
        fills: Any,
    ) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            starts, steps, sides, coordinates, colours = (
                cgutils.unpack_tuple(b, args[i]) for i in (0, 1, 2, 5, 6)
            )
            lanes = fills.dtype.lanes
            numbers = {"matrix": (args[3], 0), "gain": (args[4], 0), "offset": (args[4], 4)}
            variables = dict(zip(("y", "x"), coordinates, strict=True))
            for name, side in zip(("height", "width"), sides, strict=True):
                variables[name] = broadcast(b, b.trunc(side, I32), lanes)

            def plain(value: Value) -> Any:
                if value.op == "variable":
                    return variables[value.setting[0]]
                if value.op == "fill":
                    return colours[value.setting[0]]
                pointer, first = numbers[value.op]
                return broadcast(b, b.load(b.gep(pointer, [I64(first + value.setting[0])])), lanes)

            shared = Code(b, isa, False, plain)
            result = cgutils.alloca_once(b, context.get_value_type(fills))

            def case(values: list[Value]) -> None:
                code = shared.branched()
                code.leaf = _Gathers(code, starts, steps, plain).leaf
                b.store(context.make_tuple(b, fills, [code.wide(x)[0] for x in values]), result)

            def lanes_that(test: Value, how: str) -> Any:
                name = f"llvm.vector.reduce.{how}.v{lanes}i1"
                return call_llvm(b, name, ir.IntType(1), shared.wide(test)[0])

            with b.if_else(lanes_that(formula.is_inside, "and"), likely=True) as (inside, other):
                with inside:
                    case(formula.inside)
                with other, b.if_else(lanes_that(formula.is_near, "or")) as (near, far):
                    with near:
                        case(formula.anywhere)
                    with far:
                        case(formula.filled)
            return b.load(result)

        return fills(planes, pitches, size, matrix, levels, point, fills), emit

    return step


class _Gathers:
    """This emits a formula's loads as scalar ones, since gather instructions are often slower."""

    def __init__(
        self, code: Code, starts: list[Any], pitches: list[Any], other: Callable[[Value], Any]
    ) -> None:
        self.code, self.starts, self.pitches, self.other = code, starts, pitches, other
        self.offsets, self.run = functools.cache(self._offsets), functools.cache(self._run)
        self.operands: dict[int, Value] = {}

    def leaf(self, value: Value) -> Any:
        if value.op not in ("fetch", "word"):
            return self.other(value)
        self.operands |= {id(x): x for x in value.operands}
        place = *map(id, value.operands), *value.setting[:3]
        b, lanes = self.code.builder, self.code.lanes
        if value.op == "word":
            words, k = ceil_div(value.setting[3], 4), value.setting[4]
            return self.run(place, k // 4 * 4, min(words - k // 4 * 4, 4))[k % 4]
        addresses = self._addresses(*place)
        vector = ir.VectorType(addresses[0].type.pointee, lanes)(None)
        for lane, address in enumerate(addresses):
            vector = b.insert_element(vector, b.load(address), I32(lane))
        return vector if value.dtype.kind == "f" else b.zext(vector, ir.VectorType(I32, lanes))

    def _offsets(self, row: int, start: int, plane: int) -> list[Any]:
        """Return each lane's offset, by way of the stack: loads are cheaper than extracts."""
        b, lanes = self.code.builder, self.code.lanes
        (rows,), (starts,) = (self.code.wide(self.operands[key]) for key in (row, start))
        pitch = broadcast(b, b.trunc(self.pitches[plane], I32), lanes)
        spare = cgutils.alloca_once(b, rows.type)
        b.store(b.add(b.mul(rows, pitch), starts), spare)
        hidden = b.asm(
            ir.FunctionType(I32.as_pointer(), [spare.type]), "", "=r,0,~{memory}", [spare], True
        )
        return [b.sext(b.load(b.gep(hidden, [I32(lane)])), I64) for lane in range(lanes)]

    def _addresses(self, row: int, start: int, plane: int, down: int, across: int) -> list[Any]:
        b = self.code.builder
        base = b.gep(
            self.starts[plane], [b.add(b.mul(self.pitches[plane], I64(down)), I64(across))]
        )
        return [b.gep(base, [offset]) for offset in self.offsets(row, start, plane)]

    def _run(self, place: tuple[int, ...], first: int, words: int) -> list[Any]:
        """Load up to four words for each lane, and return a register for each word."""
        b, lanes, width = self.code.builder, self.code.lanes, 4 if words == 3 else words
        kind, each = ir.VectorType(I32, width), 4 // width
        parts = [
            b.load(
                b.bitcast(b.gep(b.bitcast(x, I32.as_pointer()), [I32(first)]), kind.as_pointer()),
                align=1,
            )
            for x in self._addresses(*place)
        ]
        registers = [
            join(
                b,
                [parts[piece + i * each + j] for piece in range(0, lanes, 4) for j in range(each)],
            )
            for i in range(width)
        ]
        if width != 2:
            return transposed_pieces(b, registers) if width == 4 else registers
        order = [i // 4 * 4 + i % 2 * 2 + i // 2 % 2 * lanes for i in range(lanes)]
        return [pick(b, registers[0], registers[1], (i + word for i in order)) for word in (0, 1)]
