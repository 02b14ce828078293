"""The micro-kernel under GEMM, Winograd and the planar direct kernel.

Tiling: a tuple of vectors of sums, in registers. Each step broadcasts one scalar for each of them,
and multiplies it by one vector that they share. One side is packed, and walks straight on; the
other is found through a table of offsets, which serves any kernel size, dilation and layout.

Contract: the order of the sums is that of the steps. `ahead` may be any address.
"""

from typing import Any

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.numbers import pair_product
from opkernels._backends.cpu.simd import Vector, fma, load, prefetch, splat
from opkernels._kernels.conv.cpu.abi import LINE

UNROLL = 4


def over_channels(width: int, pairs: tuple[str, bool] | None = None, fetched: int = 1) -> Any:
    """A helper whose vectors are packed weights, and whose scalars are the inputs of pixels.

    With `pairs`, the arguments of `pair_product`, a step takes two int16 from each side. In four
    steps it also prefetches `fetched` steps of the weights that come next, `pace` floats on.
    """
    multiply, words = (_pairs(*pairs), 2) if pairs else (_floats, 1)
    lanes = width * words

    @inline
    def accumulate(
        totals: Any,
        windows: Any,
        offsets: Longs,
        weights: Any,
        steps: int,
        ahead: Floats,
        pace: int,
    ) -> Any:
        k = 0
        while k + UNROLL <= steps:
            for line in range(0, fetched * width, LINE):
                prefetch(ahead + line)
            for u in range(UNROLL):
                vector = load(weights + (k + u) * lanes, lanes)
                totals = multiply(totals, windows, offsets[k + u], vector)
            k, ahead = k + UNROLL, ahead + pace
        while k < steps:
            totals = multiply(totals, windows, offsets[k], load(weights + k * lanes, lanes))
            k += 1
        return totals

    return accumulate


def over_pixels(height: int, width: int) -> Any:
    """A helper whose vectors are inputs, and whose scalars are packed weights."""

    @inline
    def accumulate(totals: Any, weights: Any, offsets: Longs, patch: Floats, steps: int) -> Any:
        for k in range(steps):
            totals = _floats(totals, weights, k * height, load(patch + offsets[k], width))
        return totals

    return accumulate


def over_patch(height: int, width: int, pitch: int) -> Any:
    """The same, of inputs that are `pitch` apart. Each step prefetches, `pace` further on."""

    @inline
    def accumulate(
        totals: Any, weights: Floats, patch: Floats, steps: int, ahead: Any, pace: int
    ) -> Any:
        own, k = spaced(rows(height), weights, 1), 0
        while k + UNROLL <= steps:
            for u in range(UNROLL):
                prefetch(ahead)
                totals = _floats(
                    totals, own, (k + u) * height, load(patch + (k + u) * pitch, width)
                )
                ahead = ahead + pace
            k += UNROLL
        while k < steps:
            totals = _floats(totals, own, k * height, load(patch + k * pitch, width))
            k += 1
        return totals

    return accumulate


@rowwise
def _floats(total: Vector, scalars: Floats, offset: int, vector: Vector) -> Vector:
    return fma(splat(scalars[offset], total.lanes), vector, total)


def _pairs(isa: str, vnni: bool) -> Any:
    add_pairs = pair_product(isa, vnni)

    @rowwise
    def multiply(total: Vector, scalars: Any, offset: int, vector: Vector) -> Vector:
        return add_pairs(load(scalars + offset, 2), vector, total)

    return multiply


@rowwise
def spaced(row: int, first: Any, step: int) -> Any:
    return first + row * step


@rowwise
def same(row: int, value: Vector) -> Vector:
    return value


@rowwise
def add_kept(total: Vector, row: int, kept: Any, pitch: int) -> Vector:
    return total + load(kept + row * pitch, total.lanes)
