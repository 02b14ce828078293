"""This kernel runs a filter by FFT on the CPU, as ../spectra.py describes.

Tiling: a task is one tile, which it transforms in place. Only the first levels of the tree sweep
the whole tile. Each node that fits the cache then goes down to its leaves, is multiplied by the
weights' spectrum, and comes back up. The last levels run on a transposed square of vectors.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src`, and writes all of
`dst`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Bytes
from opkernels._backends.cpu.casts import rounder
from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.jit import call, inline, on_stack, outline, pointer_to
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.shuffles import transpose
from opkernels._backends.cpu.simd import (
    Vector,
    load,
    load_rows,
    splat,
    store,
    store_every,
    store_part,
    store_rows,
)
from opkernels._core.dtypes import DType
from opkernels._core.scalars import Scalar, if_equal, if_less, maximum
from opkernels._kernels.fft.butterflies import merge, split, sweeper
from opkernels._kernels.filter.cpu.abi import Buffers, Spectra
from opkernels._kernels.filter.cpu.kernel import find_row
from opkernels._kernels.filter.cpu.routines import lanes_of
from opkernels._kernels.filter.spectra import MARGIN

L2_BYTES, L1_BYTES = 256 << 10, 16 << 10  # of a node that is taken on its own


def convolver(isa: str, dtype: DType) -> Callable[..., None]:
    """Return the routine that convolves a tile with the weights, or with none transforms it."""
    kind, lanes = dtype.storage, lanes_of(isa, dtype)
    down, up = (_descent(kind, lanes, each) for each in (split, merge))
    count, medium, small = 2 * lanes, *(n // (2 * dtype.itemsize) for n in (L2_BYTES, L1_BYTES))

    @outline
    def leaves(a: Spectra, tile: Any, start: int, size: int) -> None:
        for i in range(start, start + size, lanes * lanes):
            real, imaginary = tile + i, tile + (a.points + i)
            twiddles = load_rows(pointer_to(kind, a.last_twiddles) + 2 * i, lanes, count, lanes)
            x, y = load_rows(real, lanes, lanes, lanes), load_rows(imaginary, lanes, lanes, lanes)
            both = split(transpose(x), transpose(y), twiddles)
            x, y = both[:lanes], both[lanes:]
            if a.weights:
                weights = pointer_to(kind, a.weights) + i
                u, v = (
                    load_rows(weights, lanes, lanes, lanes),
                    load_rows(weights + a.points, lanes, lanes, lanes),
                )
                both = _products(x, y, u, v)
                both = merge(both[:lanes], both[lanes:], twiddles)
                x, y = transpose(both[:lanes]), transpose(both[lanes:])
            store_rows(real, lanes, x)
            store_rows(imaginary, lanes, y)

    def convolve(a: Spectra, numbers: Bytes) -> None:
        tile, middle, least = pointer_to(kind, numbers), min(a.points, medium), min(a.points, small)
        down(a, tile, 0, a.points, middle)
        for node in range(a.points // middle):
            down(a, tile, node * middle, middle, least)
            for part in range(middle // least):
                start = node * middle + part * least
                down(a, tile, start, least, lanes)
                leaves(a, tile, start, least)
                if a.weights:
                    up(a, tile, start, least, lanes)
            if a.weights:
                up(a, tile, node * middle, middle, least)
        if a.weights:
            up(a, tile, 0, a.points, middle)

    return convolve


@formula
def _products(x: list[Term], y: list[Term], u: list[Term], v: list[Term]) -> list[Term]:
    """Return the real parts of (x + i y) (u + i v), and then the imaginary ones."""
    each = list(zip(x, y, u, v, strict=True))
    return [a * c - b * d for a, b, c, d in each] + [a * d + b * c for a, b, c, d in each]


def _descent(kind: Any, lanes: int, butterflies: Any) -> Any:
    """Return a helper that runs the levels between a node of `size` points and nodes of `least`."""
    one_level, two_levels = (sweeper(butterflies, radix, lanes) for radix in (2, 4))
    descends = butterflies is split

    @outline
    def run(a: Spectra, tile: Any, start: int, size: int, least: int) -> None:
        twiddles, done = pointer_to(kind, a.twiddles), 1
        while done * least < size:
            radix = 2 if 2 * done * least == size else 4
            own = size // done if descends else least * done * radix
            for i in range(size // own):
                node, real = (a.points + start) // own + i, tile + (start + i * own)
                if radix == 2:
                    one_level(twiddles, node, real, real + a.points, own)
                else:
                    two_levels(twiddles, node, real, real + a.points, own)
            done *= radix

    return run


def _nearest(x: Scalar) -> Scalar:
    """Round a float64 below 2⁵¹ in size."""
    return (x + 1.5 * 2**52) - 1.5 * 2**52


_round = lanewise(_nearest)
_greater = lanewise(lambda peak, x: maximum(peak, abs(x)))
_note_fraction = lanewise(lambda found, x: if_equal(_nearest(x), x, found, 1))
_mark_below = lanewise(lambda x, least: if_less(abs(x), least, np.nan, x))


def tiles(
    isa: str, dtype: DType, result: DType, truncates: bool, guarded: bool
) -> Callable[..., None]:
    kind, written, lanes = dtype.storage, result.storage, lanes_of(isa, dtype)
    round_off = rounder(isa, dtype, result, truncates)

    @inline
    def largest(values: Vector) -> float:
        """Return the greatest lane, or NaN if there is one."""
        each, most = on_stack(kind, lanes), 0.0
        store(each, values)
        for i in range(lanes):
            most = each[i] if most == most and not each[i] <= most else most
        return most

    @inline
    def survey(a: Spectra, tile: Any) -> tuple[float, bool]:
        """Return the least result that can be trusted, and whether to round the results."""
        peaks = fractions = splat(kind(0), lanes)
        for i in range(0, 2 * a.points, lanes):
            values = load(tile + i, lanes)
            peaks, fractions = _greater(peaks, values), _note_fraction(fractions, values)
        noise = largest(peaks) * a.numbers[0]
        if a.whole_weights and largest(fractions) == 0:
            return (0.0, True) if noise < 0.25 else (np.inf, False)
        return noise * MARGIN if noise < np.inf else np.inf, False

    @inline
    def write(a: Spectra, sums: Any, count: int, least: float, rounds: bool, dst: Any) -> None:
        inner = a.source.inner
        for i in range(0, count, lanes):
            values = load(sums + i, lanes)
            values = _round(values) if rounds else values
            if guarded:
                values = _mark_below(values, splat(kind(least), lanes))
            stored = round_off(values + a.numbers[1], a.numbers[2], a.numbers[3])
            if inner == 1:
                store_part(dst + i, stored, count - i)
            else:
                store_every(dst + i * inner, inner, stored, count - i)

    def run_task(io: Buffers, a: Spectra, task: int, thread: int) -> None:
        source, tile = a.source, pointer_to(kind, io.workspace + thread * a.share)
        z, y, x, depth, height, width = (
            source.z,
            source.y,
            source.x,
            a.sides[0],
            a.sides[1],
            a.sides[2],
        )
        task, channel = divmod(task, source.inner)
        task, left = divmod(task, x.tasks)
        task, top = divmod(task, y.tasks)
        outer, front = divmod(task, z.tasks)
        front, top, left = front * z.step, top * y.step, left * x.step
        for i in range(depth * height):
            row = find_row(
                io, source, outer, front + i // height - z.before, top + i % height - y.before
            )
            first = row + channel * source.itemsize if row else 0
            call(source.load, source, first, left - x.before, width, 1, tile + i * width)
        for i in range(depth * height * width, 2 * a.points + lanes, lanes):
            store(tile + i, splat(kind(0), lanes))
        least, rounds = survey(a, tile) if guarded else (0.0, truncates)
        call(a.convolve, a, tile)
        for i in range(min(z.step, z.out - front)):
            for j in range(min(y.step, y.out - top)):
                sums = tile + (((i + z.taps - 1) * height + j + y.taps - 1) * width + x.taps - 1)
                pixel = ((outer * z.out + front + i) * y.out + top + j) * x.out + left
                dst = pointer_to(written, io.dst) + (pixel * source.inner + channel)
                write(a, sums, min(x.step, x.out - left), least, rounds, dst)

    return run_task
