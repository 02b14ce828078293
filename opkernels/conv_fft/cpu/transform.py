"""These routines transform one tile on the CPU, with the FFT that _kernels/fft/roots.py describes.

Tiling: in-place radix-4 passes over the tile take two levels of the tree each, until a node is one
vector long. The last levels run on a transposed square of such nodes, with one node in each lane.

Contract: `forward` overwrites the plane, and stores the spectrum's bins `pitch` floats apart.
`inverse` restores the plane, multiplied by the number of points.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.shuffles import load_transposed, store_transposed
from opkernels._backends.cpu.simd import load_rows, store_rows
from opkernels._kernels.fft.butterflies import merge, split, sweeper
from opkernels.conv_fft.cpu.abi import Fft


def forward(lanes: int) -> Callable[..., None]:
    one_level, two_levels = (_pass(split, radix, lanes) for radix in (2, 4))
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
            both = split(real, imaginary, twiddles)
            store_rows(spectrum + first * pitch, pitch, both[:lanes])
            store_rows(spectrum + (first * pitch + lanes), pitch, both[lanes:])

    return transform


def inverse(lanes: int) -> Callable[..., None]:
    one_level, two_levels = (_pass(merge, radix, lanes) for radix in (2, 4))
    count = 2 * lanes

    def transform(fft: Fft, plane: Floats, spectrum: Floats, pitch: int) -> None:
        for first in range(0, fft.bins, lanes):
            real = load_rows(spectrum + first * pitch, pitch, lanes, lanes)
            imaginary = load_rows(spectrum + (first * pitch + lanes), pitch, lanes, lanes)
            twiddles = load_rows(fft.last_twiddles + 2 * first * lanes, lanes, count, lanes)
            both = merge(real, imaginary, twiddles)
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
    sweep = sweeper(butterflies, radix, lanes)

    @inline
    def run(fft: Fft, plane: Floats, nodes: int) -> None:
        """Run one pass, starting at the level of the tree that has `nodes` nodes."""
        size = fft.points // nodes
        for node in range(nodes):
            real = plane + node * size
            sweep(fft.twiddles, nodes + node, real, real + fft.points, size)

    return run
