"""These CPU kernels run one stage of a reduction or a scan, which ../stages.py defines.

Tiling: the unit of work is a strip, which is LANES neighbouring lines in one part of the axis. If
`inner` is 1, a reduction's vectors lie along the axis instead, and their lanes are combined at the
end. The parts depend on the problem alone, so the thread count cannot change a result.

Contract: abi.py defines the arguments. The kernels write all of `dst`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import Vector, lane_sum, load, load_part, splat, store_part
from opkernels._core.dtypes import DType
from opkernels._kernels.prescale import LARGEST, PRESCALE, SMALLEST
from opkernels._kernels.reduce.cpu.abi import BATCH, LANES, Arguments, Buffers
from opkernels._kernels.reduce.cpu.arithmetic import arithmetic, swapped
from opkernels._kernels.reduce.problem import Kind
from opkernels._kernels.reduce.stages import needs_prescale


class Strip(NamedTuple):
    start: int  # its first element
    span: int  # elements from there to the same line of the next part
    lines: int  # There may be more than LANES.
    result: int  # its place in an array of (outer, parts, inner)


def reduce(isa: str, src: DType, dst: DType, *names: str) -> Callable[..., None]:
    value, stored, result, widen, narrow, functions = arithmetic(isa, src, dst)
    combine, before, after = (functions[name] for name in names)
    finish = after if names[2] == "average" else inline(lambda x, count: after(x))
    prescales = needs_prescale(Kind(*names), src)
    term = inline(
        lambda x, prescale: before(widen(x) * prescale) if prescales else before(widen(x))
    )

    @inline
    def combined(at: Any, count: int, step: int, lanes: int, fill: Any, prescale: Vector) -> Vector:
        total = splat(fill, LANES)
        for first in range(0, count, BATCH):
            batch = splat(fill, LANES)
            for i in range(first, min(first + BATCH, count)):
                if lanes >= LANES:
                    batch = combine(batch, term(load(at + i * step, LANES), prescale))
                else:
                    batch = combine(batch, term(load_part(at + i * step, LANES, lanes), prescale))
            total = combine(total, batch)
        return total

    @inline
    def reduced(io: Buffers, a: Arguments, s: Strip, prescale: Vector) -> Vector:
        at, fill = pointer_to(stored, io.src) + s.start, pointer_to(value, a.identity)[0]
        count = splat(value(a.divisor), LANES)
        if a.inner > 1:
            return finish(combined(at, s.span // a.inner, a.inner, s.lines, fill, prescale), count)
        vectors, rest = divmod(s.span, LANES)
        x = combined(at, vectors, LANES, LANES, fill, prescale)
        if rest:
            last = term(load_part(at + vectors * LANES, LANES, rest), prescale)
            x = combine(x, f.first_lanes(last, rest, fill))
        x = combine(x, swapped(x, 16))
        x = combine(x, swapped(x, 8))
        x = combine(x, swapped(x, 4))
        x = combine(x, swapped(x, 2))
        return finish(combine(x, swapped(x, 1)), count)

    @inline
    def run(io: Buffers, a: Arguments, s: Strip) -> None:
        one = splat(value(1), LANES)
        x = reduced(io, a, s, one)
        if prescales:
            prescale = f.if_less(x, f.like(x, LARGEST), one, f.like(x, 1 / PRESCALE))
            prescale = f.if_less(x, f.like(x, SMALLEST), f.like(x, PRESCALE), prescale)
            if lane_sum(f.first_lanes(f.absolute(prescale - one), min(s.lines, LANES), value(0))):
                x = f.divide(reduced(io, a, s, prescale), prescale)
        store_part(pointer_to(result, io.dst) + s.result, narrow(x), s.lines)

    return _in_strips(run)


def scan(isa: str, src: DType, dst: DType, *names: str) -> Callable[..., None]:
    value, stored, result, widen, narrow, _ = arithmetic(isa, src, dst)

    @inline
    def run(io: Buffers, a: Arguments, s: Strip) -> None:
        carry = total = splat(value(0), LANES)
        if a.parts > 1:
            carry = load_part(pointer_to(value, io.carries) + s.result, LANES, s.lines)
        count = s.span // a.inner
        for i in range(count):
            at = s.start + (count - 1 - i if a.reverse else i) * a.inner
            earlier = total
            total = total + widen(load_part(pointer_to(stored, io.src) + at, LANES, s.lines))
            sums = carry + (earlier if a.exclusive else total)
            store_part(pointer_to(result, io.dst) + at, narrow(sums), s.lines)

    return _in_strips(run)


def _in_strips(run: Any) -> Callable[..., None]:
    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        first = task * a.block
        row, strip = divmod(first, (a.inner + LANES - 1) // LANES)
        (outer, part), column = divmod(row, a.parts), strip * LANES
        for _ in range(min(a.block, a.strips - first)):
            start, span = outer * a.length + part * a.span, min(a.span, a.length - part * a.span)
            result = (outer * a.parts + part) * a.inner + column
            run(io, a, Strip(start + column, span, a.inner - column, result))
            column += LANES
            if column >= a.inner:
                column, part = 0, part + 1
            if part == a.parts:
                part, outer = 0, outer + 1

    return run_task
