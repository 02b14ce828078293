"""This is the micro-kernel of GEMM, `matmul`, Winograd and the planar direct kernel.

Tiling: the accumulators are a tuple of vectors in registers. Each step broadcasts one scalar for
each accumulator, and multiplies it by one vector that all of them share. The weights are packed and
read sequentially. The inputs are found through a table of offsets, which serves any kernel size,
dilation and layout, or lie at a fixed pitch.

Contract: products are accumulated in the order of the steps. `ahead` is only prefetched, so it may
be any address.
"""

from typing import Any

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.dot_products import dot_product
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.simd import Vector, fma, load, prefetch, splat
from opkernels._backends.cpu.translation import shared
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.conv.cpu.abi import LINE

UNROLL = 4


@shared
def microkernel_over_channels(
    width: int, fetched: int = 1, isa: str = "generic", dtype: DType = FLOAT32
) -> Any:
    """Return a micro-kernel that loads vectors of packed weights and broadcasts pixels' inputs.

    A step takes 32 bits of `dtype` from each operand, as in `dot_product`. Every UNROLL steps, the
    micro-kernel prefetches `fetched` steps' worth of upcoming weights at `ahead`, and advances
    `ahead` by `pace` floats.
    """
    multiply = _floats if dtype == FLOAT32 else _words(isa, dtype)
    lanes = width * 4 // dtype.itemsize

    @inline
    def accumulate(
        acc: Any,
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
                acc = multiply(acc, windows, offsets[k + u], vector)
            k, ahead = k + UNROLL, ahead + pace
        while k < steps:
            acc = multiply(acc, windows, offsets[k], load(weights + k * lanes, lanes))
            k += 1
        return acc

    return accumulate


def microkernel_over_pixels(height: int, width: int) -> Any:
    """Return a micro-kernel that loads vectors of inputs and broadcasts packed weights."""

    @inline
    def accumulate(acc: Any, weights: Any, offsets: Longs, patch: Floats, steps: int) -> Any:
        for k in range(steps):
            acc = _floats(acc, weights, k * height, load(patch + offsets[k], width))
        return acc

    return accumulate


def microkernel_over_patch(height: int, width: int, pitch: int) -> Any:
    """Return a micro-kernel like `microkernel_over_pixels`, for inputs that are `pitch` apart.

    Each unrolled step prefetches at `ahead`, and then advances `ahead` by `pace`.
    """

    @inline
    def accumulate(
        acc: Any, weights: Floats, patch: Floats, steps: int, ahead: Any, pace: int
    ) -> Any:
        own, k = row_pointers(rows(height), weights, 1), 0
        while k + UNROLL <= steps:
            for u in range(UNROLL):
                prefetch(ahead)
                acc = _floats(acc, own, (k + u) * height, load(patch + (k + u) * pitch, width))
                ahead = ahead + pace
            k += UNROLL
        while k < steps:
            acc = _floats(acc, own, k * height, load(patch + k * pitch, width))
            k += 1
        return acc

    return accumulate


@rowwise
def _floats(total: Vector, scalars: Floats, offset: int, vector: Vector) -> Vector:
    return fma(splat(scalars[offset], total.lanes), vector, total)


def _words(isa: str, dtype: DType) -> Any:
    add_dots, count = dot_product(isa, dtype), 4 // dtype.itemsize

    @rowwise
    def multiply(total: Vector, scalars: Any, offset: int, vector: Vector) -> Vector:
        return add_dots(load(scalars + offset, count), vector, total)

    return multiply


@rowwise
def row_pointers(row: int, first: Any, step: int) -> Any:
    return first + row * step


@rowwise
def repeated(row: int, value: Vector) -> Vector:
    return value


@rowwise
def add_stored(total: Vector, row: int, stored: Any, pitch: int) -> Vector:
    return total + load(stored + row * pitch, total.lanes)


@rowwise
def plus(total: Vector, bias: Vector) -> Vector:
    return total + bias


@rowwise
def target(row: int, targets: Longs, channel: int) -> int:
    return targets[row] + channel
