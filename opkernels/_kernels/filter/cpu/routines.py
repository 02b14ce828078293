"""These routines do a filter's arithmetic on lines of numbers, and are called by address.

Only they know the dtypes, so a new pair of dtypes needs no new build of the kernels.

Contract: a line in the workspace may be read and written up to a whole block past its end. The
source and the result are touched only within their rows.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu.abi import Bytes, Longs
from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.casts import caster, divide, rounder, shifted_high_half
from opkernels._backends.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.simd import (
    Vector,
    fma,
    lane_sum,
    load,
    load_part,
    prefetch,
    splat,
    store,
    store_part,
)
from opkernels._backends.cpu.target import LANES
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.filter.cpu.abi import VECTORS, Source, Step
from opkernels._kernels.filter.problem import CHUNK

PARTS = 2  # A block is this many wide vectors, whose narrowed results fill whole registers.
AHEAD = 1024  # The result is prefetched this many bytes ahead.


class Numbers(NamedTuple):
    """These are a step's `numbers`."""

    factor: float
    addend: float
    least: float
    most: float
    unused: int  # This keeps `rowwise` from taking them for a row each.


def lanes_of(isa: str, dtype: DType) -> int:
    return LANES[isa] * 4 // dtype.itemsize


def loader(isa: str, src: DType, dtype: DType) -> Callable[..., None]:
    """Return the routine that converts `pixels` pixels of a row, from `left` on, with its border.

    It takes all of a pixel's channels, or one. A null row is all fill, and with no channels only
    the fill around the row is written.
    """
    stored, kind, lanes = src.storage, dtype.storage, lanes_of(isa, dtype)
    cast, scales = caster(isa, src, dtype), src.is_float

    @inline
    def converted(factor: Any, raw: Vector) -> Vector:
        return cast(raw) * factor if scales else cast(raw)

    def load_row(
        source: Source, row: Bytes, left: int, pixels: int, channels: int, line: Bytes
    ) -> None:
        x, inner, fill = source.x, source.inner, kind(source.numbers[0] * source.numbers[1])
        first, dst, count = pointer_to(stored, row), pointer_to(kind, line), channels or inner
        factor, begin = kind(source.numbers[1]), min(max(-left, 0), pixels)
        end = max(min(x.size - left, pixels), begin)
        if channels and not row:
            for i in range(0, pixels * count, lanes):
                store_part(dst + i, splat(fill, lanes), pixels * count - i)
            return
        if channels == inner:
            run, own, length = (
                first + (left + begin) * inner,
                dst + begin * inner,
                (end - begin) * inner,
            )
            whole, below = length // lanes * lanes, run + x.size * inner
            for i in range(0, whole, lanes):
                prefetch(below + i)
                store(own + i, converted(factor, load(run + i, lanes)))
            if whole < length:
                rest = converted(factor, load_part(run + whole, lanes, length - whole))
                store_part(own + whole, rest, length - whole)
        elif channels:
            for i in range(begin, end):
                store(dst + i, converted(factor, load(first + (left + i) * inner, 1)))
        for i in range(pixels - (end - begin)):
            pixel = i if i < begin else i + end - begin
            at = bordered(left + pixel, x.size, x.border)
            for c in range(count):
                if at < 0:
                    dst[pixel * count + c] = fill
                elif channels:
                    store(
                        dst + (pixel * count + c),
                        converted(factor, load(first + (at * inner + c), 1)),
                    )

    return load_row


def combiner(
    isa: str, dtype: DType, summation: str, scaling: str, rounding: tuple[DType, bool] | None,
    out: DType, is_last: bool,
) -> Callable[..., None]:  # fmt: skip
    """Return the routine of a `Step` that accumulates in `dtype`.

    summation: "plain"; "chunked", for a long sum; or "strict", which uses the mirrors.
    scaling: "multiply" or "divide" by the step's number, and then add; "whole", which rounds
        a quotient of 16-bit integers; or "".
    rounding: the dtype that the result is rounded to, and whether by truncation.
    out: the dtype that it is stored in, in the workspace unless the step `is_last`.
    """
    kind, lanes = dtype.storage, lanes_of(isa, dtype) * VECTORS // PARTS
    block, add_terms = PARTS * lanes, _summer(dtype, lanes, summation == "strict")
    finish, chunk = (
        _finisher(isa, dtype, scaling, rounding, out),
        CHUNK if summation == "chunked" else 0,
    )
    written, itemsize, block_bytes = out.storage, out.itemsize, block * out.itemsize

    @rowwise
    def zero(row: int) -> Vector:
        return splat(kind(0), lanes)

    @rowwise
    def plus(total: Vector, more: Vector) -> Vector:
        return total + more

    @rowwise
    def put(total: Vector, row: int, numbers: Numbers, dst: Any) -> None:
        store(dst + row * lanes, finish(total, numbers))

    @rowwise
    def put_part(total: Vector, row: int, numbers: Numbers, dst: Any, count: int) -> None:
        if row * lanes < count:
            store_part(dst + row * lanes, finish(total, numbers), count - row * lanes)

    def combine(step: Step, workspace: Bytes, shift: int, length: int, line: Bytes) -> None:
        row, dst, given = rows(PARTS), pointer_to(written, line), step.numbers
        numbers = Numbers(given[0], given[1], given[2], given[3], 0)  # A store might alias them.
        for i in range(0, length, block):
            for ahead in range(0, block_bytes if is_last else 0, 64):
                prefetch(line + (i * itemsize + ahead + AHEAD))
            first = min(step.terms, chunk) if chunk else step.terms
            total = add_terms(zero(row), step, workspace, shift, i, 0, first)
            while chunk and first < step.terms:
                end = min(first + chunk, step.terms)
                total = plus(total, add_terms(zero(row), step, workspace, shift, i, first, end))
                first = end
            if is_last and i + block > length:
                put_part(total, row, numbers, dst + i, length - i)
            else:
                put(total, row, numbers, dst + i)

    return combine


def triple_combiner(
    isa: str, dtype: DType, scaling: str, rounding: tuple[DType, bool] | None,
    out: DType, is_last: bool,
) -> Callable[..., None]:  # fmt: skip
    """Return `combiner`'s routine for a plain sum of three terms, which stay in registers."""
    kind, lanes, written = dtype.storage, 2 * lanes_of(isa, dtype), out.storage
    finish, find = _finisher(isa, dtype, scaling, rounding, out), _finder(dtype)
    multiply_add, size = _multiplier(dtype), lanes * out.itemsize

    @rowwise
    def line_of(term: int, step: Step, workspace: Bytes, shift: int) -> Any:
        return find(step, workspace, step.offsets[term] + shift)

    @rowwise
    def weight_of(term: int, step: Step) -> Vector:
        return splat(pointer_to(kind, step.weights)[term], lanes)

    @inline
    def total_at(lines: Any, weights: Any, i: int) -> Vector:
        total = multiply_add(load(lines[0] + i, lanes), weights[0], splat(kind(0), lanes))
        total = multiply_add(load(lines[1] + i, lanes), weights[1], total)
        return multiply_add(load(lines[2] + i, lanes), weights[2], total)

    def combine(step: Step, workspace: Bytes, shift: int, length: int, line: Bytes) -> None:
        dst, given = pointer_to(written, line), step.numbers
        numbers = Numbers(given[0], given[1], given[2], given[3], 0)
        lines, weights = line_of(rows(3), step, workspace, shift), weight_of(rows(3), step)
        whole = length - length % lanes if is_last else length
        for i in range(0, whole, lanes):
            for ahead in range(0, size if is_last else 0, 64):
                prefetch(pointer_to(np.uint8, dst + i) + (ahead + AHEAD))
            store(dst + i, finish(total_at(lines, weights, i), numbers))
        if whole < length:
            store_part(
                dst + whole, finish(total_at(lines, weights, whole), numbers), length - whole
            )

    return combine


def _finder(dtype: DType) -> Any:
    kind = dtype.storage

    @inline
    def find(step: Step, workspace: Bytes, offset: int) -> Any:
        return pointer_to(kind, workspace + (offset - step.wrap if offset >= step.wrap else offset))

    return find


def _multiplier(dtype: DType) -> Any:
    return fma if dtype.is_float else inline(lambda x, weight, total: x * weight + total)


def _summer(dtype: DType, lanes: int, strict: bool) -> Any:
    kind, find, multiply_add = dtype.storage, _finder(dtype), _multiplier(dtype)

    @rowwise
    def add(total: Vector, row: int, line: Any, weight: Vector) -> Vector:
        return multiply_add(load(line + row * lanes, lanes), weight, total)

    @rowwise
    def add_pair(
        total: Vector, row: int, line: Any, mirror: Any, sign: Any, weight: Vector
    ) -> Vector:
        return (
            total
            + (load(line + row * lanes, lanes) + load(mirror + row * lanes, lanes) * sign) * weight
        )

    @inline
    def add_terms(
        total: Any, step: Step, workspace: Bytes, shift: int, i: int, begin: int, end: int
    ) -> Any:
        for t in range(begin, end):
            line, weight = (
                find(step, workspace, step.offsets[t] + shift) + i,
                splat(pointer_to(kind, step.weights)[t], lanes),
            )
            sign = pointer_to(kind, step.signs)[t] if strict else kind(0)
            if strict:
                mirror = find(step, workspace, step.mirrors[t] + shift) + i
                total = add_pair(total, rows(PARTS), line, mirror, sign, weight)
            else:
                total = add(total, rows(PARTS), line, weight)
        return total

    return add_terms


def _finisher(
    isa: str, dtype: DType, scaling: str, rounding: tuple[DType, bool] | None, out: DType
) -> Any:
    real = FLOAT32 if not dtype.is_float and rounding else dtype
    widen, kind = caster(isa, dtype, real), real.storage
    scale = {
        "": lambda x, n: x,
        "whole": lambda x, n: shifted_high_half(x + kind(n[1]), kind(n[0]), kind(n[2])),
        "multiply": lambda x, n: fma(x, splat(kind(n[0]), x.lanes), splat(kind(n[1]), x.lanes)),
        "divide": lambda x, n: divide(x, splat(kind(n[0]), x.lanes)) + n[1],
    }[scaling]
    scaled, now = inline(scale), rounding[0] if rounding else real
    round_off = rounder(isa, real, *rounding) if rounding else inline(lambda x, least, most: x)
    convert = caster(isa, now, out)

    @inline
    def finish(total: Vector, numbers: Any) -> Vector:
        return convert(round_off(scaled(widen(total), numbers), numbers[2], numbers[3]))

    return finish


def adder(isa: str, dtype: DType, out: DType) -> Callable[..., None]:
    """Return the routine that adds two lines, of which the second may be null."""
    kind, written, lanes, convert = (
        dtype.storage,
        out.storage,
        lanes_of(isa, dtype),
        caster(isa, dtype, out),
    )

    def add(first: Bytes, second: Bytes, length: int, line: Bytes) -> None:
        a, b, dst = pointer_to(kind, first), pointer_to(kind, second), pointer_to(written, line)
        for i in range(0, length, lanes):
            total = load(a + i, lanes)
            store(dst + i, convert(total + load(b + i, lanes) if second else total))

    return add


def nan_finder(isa: str, dtype: DType) -> Callable[..., None]:
    """Return the routine that sets a flag to whether a line of the result has a NaN or an Inf."""
    real = dtype if dtype.itemsize > 2 else FLOAT32
    stored, zero, lanes, widen = (
        dtype.storage,
        real.storage(0),
        lanes_of(isa, real),
        caster(isa, dtype, real),
    )

    def has_nan(line: Bytes, length: int, flag: Longs) -> None:
        total = splat(zero, lanes)
        for i in range(0, length, lanes):
            total = total + widen(load_part(pointer_to(stored, line) + i, lanes, length - i)) * zero
        flag[0] = 1 if math.isnan(lane_sum(total)) else 0

    return has_nan
