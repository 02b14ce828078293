"""These routines transform one tile on the CPU, with the FFT that ../roots.py describes.

Tiling: in-place radix-4 passes over the tile take two levels of the tree each, until a node is one
vector long. The last levels run on a transposed square of such nodes, with one node in each lane.

Contract: `forward` overwrites the plane, and stores the spectrum's bins `pitch` floats apart.
`inverse` restores the plane, multiplied by the number of points.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.formula import Term, formula
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._backends.cpu.shuffles import load_transposed, store_transposed
from opkernels._backends.cpu.simd import Vector, load_rows, splat, store_rows
from opkernels.conv_fft.cpu.abi import Fft


def forward(lanes: int) -> Callable[..., None]:
    one_level, two_levels = (_pass(_split, radix, lanes) for radix in (2, 4))
    count = 2 * lanes

    def transform(fft: Fft, plane: Floats, spectrum: Floats, pitch: int) -> None:
        nodes = 1
        if _has_odd_levels(fft):
            one_level(fft, plane, nodes)
            nodes = 2
        while nodes < fft.bins:
            two_levels(fft, plane, nodes)
            nodes *= 4
        for first in range(0, fft.bins, lanes):
            real = load_transposed(plane + first * lanes, lanes, lanes, lanes)
            imaginary = load_transposed(plane + (fft.points + first * lanes), lanes, lanes, lanes)
            twiddles = load_rows(fft.last_twiddles + 2 * first * lanes, lanes, count, lanes)
            both = _split(real, imaginary, twiddles)
            store_rows(spectrum + first * pitch, pitch, both[:lanes])
            store_rows(spectrum + (first * pitch + lanes), pitch, both[lanes:])

    return transform


def inverse(lanes: int) -> Callable[..., None]:
    one_level, two_levels = (_pass(_merge, radix, lanes) for radix in (2, 4))
    count = 2 * lanes

    def transform(fft: Fft, plane: Floats, spectrum: Floats, pitch: int) -> None:
        for first in range(0, fft.bins, lanes):
            real = load_rows(spectrum + first * pitch, pitch, lanes, lanes)
            imaginary = load_rows(spectrum + (first * pitch + lanes), pitch, lanes, lanes)
            twiddles = load_rows(fft.last_twiddles + 2 * first * lanes, lanes, count, lanes)
            both = _merge(real, imaginary, twiddles)
            store_transposed(plane + first * lanes, lanes, both[:lanes])
            store_transposed(plane + (fft.points + first * lanes), lanes, both[lanes:])
        nodes = fft.bins // 4
        while nodes:
            two_levels(fft, plane, nodes)
            nodes //= 4
        if _has_odd_levels(fft):
            one_level(fft, plane, 1)

    return transform


@inline
def _has_odd_levels(fft: Fft) -> bool:
    return fft.bins & 0x2AAAAAAAAAAAAAAA != 0


def _pass(butterflies: Any, radix: int, lanes: int) -> Any:
    count = 2 * radix

    @rowwise
    def twiddle(i: int, fft: Fft, node: int) -> Vector:
        """Broadcast part `i` of the twiddle factors, in tree order: unused, node, two children."""
        return splat(fft.twiddles[2 * node + i % 2 if i < 4 else 4 * node + i - 4], lanes)

    @inline
    def run(fft: Fft, plane: Floats, nodes: int) -> None:
        """Run one pass, starting at the level of the tree that has `nodes` nodes."""
        part = fft.points // (nodes * radix)
        for node in range(nodes):
            twiddles = twiddle(rows(count), fft, nodes + node)
            for i in range(0, part, lanes):
                real = plane + (node * radix * part + i)
                imaginary = real + fft.points
                both = butterflies(
                    load_rows(real, part, radix, lanes),
                    load_rows(imaginary, part, radix, lanes),
                    twiddles,
                )
                store_rows(real, part, both[:radix])
                store_rows(imaginary, part, both[radix:])

    return run


def _butterflies(size: int, node: int = 1, first: int = 0) -> list[tuple[int, int, int]]:
    """List each butterfly's node and two operand indices, depth first to save registers."""
    half = size // 2
    if not half:
        return []
    own = [(node, i, i + half) for i in range(first, first + half)]
    return (
        own + _butterflies(half, 2 * node, first) + _butterflies(half, 2 * node + 1, first + half)
    )


@formula
def _split(x: list[Term], y: list[Term], twiddles: list[Term]) -> list[Term]:
    """Map (a, b) to (a + w b, a - w b) in x + i y. Return the real parts, then the imaginary."""
    for node, a, b in _butterflies(len(x)):
        cos, sin = twiddles[2 * node : 2 * node + 2]
        real, imaginary = x[a] + x[b] * cos - y[b] * sin, y[a] + y[b] * cos + x[b] * sin
        x[a], y[a], x[b], y[b] = real, imaginary, x[a] * 2 - real, y[a] * 2 - imaginary
    return x + y


@formula
def _merge(x: list[Term], y: list[Term], twiddles: list[Term]) -> list[Term]:
    """Map (a, b) to (a + b, (a - b) / w), which inverts `_split` up to a factor of 2 a level."""
    for node, a, b in reversed(_butterflies(len(x))):
        cos, sin = twiddles[2 * node : 2 * node + 2]
        real, imaginary = x[a] - x[b], y[a] - y[b]
        x[a], y[a] = x[a] + x[b], y[a] + y[b]
        x[b], y[b] = real * cos + imaginary * sin, imaginary * cos - real * sin
    return x + y
