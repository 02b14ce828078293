"""Softmax and LRN on the CPU.

Tiling: a strip is one contiguous line, with the lanes along it; or else a vector's worth of
neighbouring lines, with a lane for each, which are gathered if they are contiguous but short. Its
exponentials or squares wait in the workspace.

Contract: arguments as in abi.py. Reads only `src`, writes all of `dst`, and needs nothing from
the workspace's earlier contents.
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

RUN = 64  # vectors in a running sum, which keeps its error small


class Strip(NamedTuple):
    """Vector i starts at `start + i * step`, and has `lanes - i * fewer` of them or more."""

    start: int
    vectors: int
    step: int
    lanes: int
    fewer: int
    apart: int  # from lane to lane


def softmax(isa: str, dtype: DType) -> Callable[..., None]:
    read, write = _accessors(isa, dtype)

    @inline
    def convert(io: Buffers, a: Arguments, strip: Strip, kept: Floats) -> None:
        lowest = np.float32(-np.inf)
        for i in range(strip.vectors):
            store(kept + i * LANES, read(io, strip, i))
        most = splat(lowest, LANES)
        if strip.fewer:
            store(kept + a.size, most)
        for i in range(strip.vectors):
            most = f.maximum(most, load(kept + i * LANES, LANES))
        if strip.fewer:
            most = f.lane_maximum(most)
        # The maxima are counted apart, so that a logarithm close to 0 keeps its digits.
        zeros, ones = f.like(most, 0), f.like(most, 1)
        rest, maxima = zeros, zeros
        for first in range(0, strip.vectors, RUN):
            run = zeros
            for i in range(first, min(first + RUN, strip.vectors)):
                shifted = load(kept + i * LANES, LANES) - most
                power, greatest = f.exp(shifted), f.if_less(shifted, zeros, zeros, ones)
                store(kept + i * LANES, shifted if a.logarithm else power)
                run, maxima = run + (power - greatest), maxima + greatest
            rest = rest + run
        if strip.fewer:
            rest, maxima = splat(lane_sum(rest), LANES), splat(lane_sum(maxima), LANES)
        rest = rest + (maxima - 1)
        total = f.log1p(rest) if a.logarithm else f.divide(ones, rest + 1)
        for i in range(strip.vectors):
            value = load(kept + i * LANES, LANES)
            write(io, strip, i, value - total if a.logarithm else value * total)

    return _in_strips(convert)


def lrn(isa: str, dtype: DType) -> Callable[..., None]:
    read, write = _accessors(isa, dtype)

    @inline
    def convert(io: Buffers, a: Arguments, strip: Strip, kept: Floats) -> None:
        pitch, zeros = 1 if strip.fewer else LANES, splat(ZERO, LANES)
        squares = kept + a.before * pitch
        for i in range(0, a.before * pitch, LANES):
            store(kept + i, zeros)
        for i in range(strip.vectors):
            x = read(io, strip, i)
            store(squares + i * LANES, x * x)
        for i in range(0, a.after * pitch, LANES):
            store(squares + (strip.vectors * LANES + i), zeros)
        # In passes of their own, so that the processor overlaps the long chains of many vectors.
        gain, bias = splat(a.numbers[1], LANES), splat(a.numbers[0], LANES)
        for i in range(strip.vectors):
            total = zeros
            for j in range(a.before + a.after + 1):
                total = total + load(kept + (i * LANES + j * pitch), LANES)
            store(kept + i * LANES, fma(total, gain, bias))
        for i in range(strip.vectors):
            write(io, strip, i, read(io, strip, i) * _power(load(kept + i * LANES, LANES), a))

    return _in_strips(convert)


@inline
def _power(base: Vector, a: Arguments) -> Vector:
    """Roots serve the two powers that published networks use."""
    power = a.numbers[2]
    if power == -0.75 or power == -0.5:
        root = f.sqrt(base)
        return f.divide(f.like(base, 1), root if power == -0.5 else root * f.sqrt(root))
    return f.exp(f.normal_log(base) * power)


def _accessors(isa: str, dtype: DType) -> tuple[Any, Any]:
    carrier, widen, narrow = dtype.storage, widening(isa, dtype), narrowing(isa, dtype)

    @inline
    def read(io: Buffers, s: Strip, i: int) -> Vector:
        first = pointer_to(carrier, io.src) + (s.start + i * s.step)
        if s.apart > 1:
            return widen(load_every(first, s.apart, LANES, s.lanes))
        return widen(load_part(first, LANES, s.lanes - i * s.fewer))

    @inline
    def write(io: Buffers, s: Strip, i: int, values: Vector) -> None:
        first = pointer_to(carrier, io.dst) + (s.start + i * s.step)
        if s.apart > 1:
            store_every(first, s.apart, narrow(values), s.lanes)
        else:
            store_part(first, narrow(values), s.lanes - i * s.fewer)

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
