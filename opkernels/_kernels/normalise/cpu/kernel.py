"""These CPU kernels compute softmax and LRN.

Tiling: the unit of work is a strip. A strip is either one contiguous line, vectorised along its
length, or LANES neighbouring lines with one SIMD lane each. Short contiguous lines take the second
form, through gathers. The workspace holds a strip's exponentials or squares between passes.

Contract: abi.py defines the arguments. The kernels read only `src`, write all of `dst`, and do not
depend on the workspace's earlier contents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import (
    ZERO,
    Vector,
    at_least,
    fma,
    lane_sum,
    load,
    load_every,
    load_part,
    splat,
    store,
    store_every,
    store_part,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.normalise.cpu.abi import LANES, Arguments, Buffers

LOWEST = np.float32(-np.inf)
SUM_CHUNK = 64  # Summing in chunks of this many vectors keeps the rounding error small.


class Strip(NamedTuple):
    """Vector i of a strip starts at `start + i * step`.

    Its first `lanes - i * lane_decrement` lanes are valid, or all of them if that exceeds LANES.
    """

    start: int
    vectors: int
    step: int
    lanes: int
    lane_decrement: int  # LANES if the strip is vectorised along one line, and otherwise 0
    lane_stride: int  # in elements


def softmax(isa: str, src: DType, dst: DType, logarithm: bool) -> Callable[..., None]:
    read, write = _accessors(isa, src, dst)

    @inline
    def convert(io: Buffers, a: Arguments, strip: Strip, scratch: Floats) -> None:
        # This maximum may drop a NaN, which then reaches the sum instead.
        line_max = splat(LOWEST, LANES)
        for i in range(strip.vectors):
            x, left = read(io, strip, i), strip.lanes - i * strip.lane_decrement
            if left < LANES:
                x = f.first_lanes(x, left, LOWEST)
            store(scratch + i * LANES, x)
            line_max = at_least(line_max, x)
        if strip.lane_decrement:
            line_max = f.lane_maximum(line_max)
        # A log-softmax counts the maxima separately, so that log1p keeps full precision close to 0.
        zeros, ones = f.like(line_max, 0), f.like(line_max, 1)
        rest, max_count = zeros, zeros
        for first in range(0, strip.vectors, SUM_CHUNK):
            chunk_sum = zeros
            for i in range(first, min(first + SUM_CHUNK, strip.vectors)):
                shifted = load(scratch + i * LANES, LANES) - line_max
                power = f.exp(shifted)
                store(scratch + i * LANES, shifted if logarithm else power)
                if logarithm:
                    is_max = f.if_less(shifted, zeros, zeros, ones)
                    power, max_count = power - is_max, max_count + is_max
                chunk_sum = chunk_sum + power
            rest = rest + chunk_sum
        if strip.lane_decrement:
            rest, max_count = splat(lane_sum(rest), LANES), splat(lane_sum(max_count), LANES)
        total = f.log1p(rest + (max_count - 1)) if logarithm else f.divide(ones, rest)
        for i in range(strip.vectors):
            value = load(scratch + i * LANES, LANES)
            write(io, strip, i, value - total if logarithm else value * total)

    return _in_strips(convert)


def lrn(isa: str, src: DType, dst: DType) -> Callable[..., None]:
    read, write = _accessors(isa, src, dst)

    @inline
    def convert(io: Buffers, a: Arguments, strip: Strip, scratch: Floats) -> None:
        pitch, zeros = 1 if strip.lane_decrement else LANES, splat(ZERO, LANES)
        squares = scratch + a.before * pitch
        for i in range(0, a.before * pitch, LANES):
            store(scratch + i, zeros)
        for i in range(strip.vectors):
            x = read(io, strip, i)
            store(squares + i * LANES, x * x)
        for i in range(0, a.after * pitch, LANES):
            store(squares + (strip.vectors * LANES + i), zeros)
        # Separate passes let the processor overlap the long dependency chains of many vectors.
        gain, bias = splat(a.lrn_constants[1], LANES), splat(a.lrn_constants[0], LANES)
        for i in range(strip.vectors):
            total = zeros
            for j in range(a.before + a.after + 1):
                total = total + load(scratch + (i * LANES + j * pitch), LANES)
            store(scratch + i * LANES, fma(total, gain, bias))
        for i in range(strip.vectors):
            write(io, strip, i, read(io, strip, i) * _power(load(scratch + i * LANES, LANES), a))

    return _in_strips(convert)


@inline
def _power(base: Vector, a: Arguments) -> Vector:
    """Return `base` to the LRN's power. The usual -0.5 and -0.75 need only square roots."""
    power = a.lrn_constants[2]
    if power == -0.75 or power == -0.5:
        root = f.sqrt(base)
        return f.divide(f.like(base, 1), root if power == -0.5 else root * f.sqrt(root))
    return f.exp(f.normal_log(base) * power)


def _accessors(isa: str, src: DType, dst: DType) -> tuple[Any, Any]:
    stored, result, widen, narrow = (
        src.storage,
        dst.storage,
        widening(isa, src),
        narrowing(isa, dst),
    )

    @inline
    def read(io: Buffers, s: Strip, i: int) -> Vector:
        first = pointer_to(stored, io.src) + (s.start + i * s.step)
        if s.lane_stride > 1:
            return widen(load_every(first, s.lane_stride, LANES, s.lanes))
        return widen(load_part(first, LANES, s.lanes - i * s.lane_decrement))

    @inline
    def write(io: Buffers, s: Strip, i: int, values: Vector) -> None:
        first = pointer_to(result, io.dst) + (s.start + i * s.step)
        if s.lane_stride > 1:
            store_every(first, s.lane_stride, narrow(values), s.lanes)
        else:
            store_part(first, narrow(values), s.lanes - i * s.lane_decrement)

    return read, write


def _in_strips(convert: Any) -> Callable[..., None]:
    def run_task(io: Buffers, a: Arguments, task: int, thread: int) -> None:
        across = (a.inner + LANES - 1) // LANES
        for number in range(task * a.block, min((task + 1) * a.block, a.strips)):
            if a.gathered:
                first = number * LANES
                strip = Strip(first * a.size, a.size, 1, a.outer - first, 0, a.size)
            elif a.inner == 1:
                strip = Strip(
                    number * a.size, (a.size + LANES - 1) // LANES, LANES, a.size, LANES, 1
                )
            else:
                outer, first = number // across, number % across * LANES
                strip = Strip(
                    outer * a.size * a.inner + first, a.size, a.inner, a.inner - first, 0, 1
                )
            convert(io, a, strip, io.workspace + thread * a.share)

    return run_task
