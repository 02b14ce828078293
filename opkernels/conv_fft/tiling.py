"""This module chooses overlap-save tiles for CUDA and OpenCL, and computes the filters' spectra.

A tile has twice as many pixels as the FFT has points. A filter that is too large for a tile is cut
into pieces. Each output is then a sum over terms, where a term is an input channel paired with one
piece of the filter.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opkernels._core.geometry import Axis
from opkernels._core.integers import ceil_div
from opkernels._kernels.conv import packing
from opkernels._kernels.conv.param import Param
from opkernels._kernels.conv.problem import Problem
from opkernels._kernels.fft import roots


class Side(NamedTuple):
    """A side describes a tiling along one axis."""

    piece: int  # the taps in one piece of the filter
    pieces: int
    step: int  # the valid outputs of one tile
    tiles: int

    @classmethod
    @functools.lru_cache(1024)
    def of(cls, axis: Axis, length: int) -> "Side":
        """Cover `axis` with tiles of `length` pixels.

        The filter is cut into pieces of at most a whole tile or at most half a tile, whichever
        takes fewer transforms.
        """
        counts = (ceil_div(axis.taps, length), ceil_div(axis.taps, ceil_div(length, 2)))
        pieces = [ceil_div(axis.taps, count) for count in counts]
        sides = (
            cls(n, ceil_div(axis.taps, n), length - n + 1, ceil_div(axis.out, length - n + 1))
            for n in pieces
        )
        return min(sides, key=lambda side: side.tiles * (side.pieces + 1))


class Tiling(NamedTuple):
    y: Side
    x: Side
    column_bits: int
    points: int

    @classmethod
    def of(cls, p: Problem, levels: int, least_bits: int = 0) -> "Tiling":
        """Choose the tile shape that takes the fewest transforms, and the widest in a tie.

        The transforms of a tile that is under 32 pixels wide count double.
        """
        shapes = (
            cls(Side.of(p.y, 2 << levels >> bits), Side.of(p.x, 1 << bits), bits, 1 << levels)
            for bits in range(levels + 1, least_bits - 1, -1)
        )
        return min(shapes, key=lambda t: t.tiles * (t.pieces + 1) * (1 + (t.column_bits < 5)))

    @property
    def pieces(self) -> int:
        return self.y.pieces * self.x.pieces

    @property
    def tiles(self) -> int:
        """Return the number of tiles in one image."""
        return self.y.tiles * self.x.tiles

    @property
    def key(self) -> tuple[int, ...]:
        """Return the fields that the filters' spectra depend on, as a cache key."""
        return self.y.piece, self.x.piece, self.column_bits

    def filters(self, p: Problem) -> int:
        return p.groups * p.group_out * p.group_in * self.pieces

    def surveys(self, p: Problem) -> tuple[int, int]:
        """Return how many inverse and how many forward transforms the guard has to survey."""
        tiles = p.batch * self.tiles * p.groups
        return tiles * p.group_out, tiles * (self.pieces if self.pieces > 1 else p.group_out)

    def weight_bytes(self, p: Problem) -> int:
        return 8 * self.points * self.filters(p)

    def spectra(self, p: Problem, param: Param) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the filters' spectra in batches, each with its slice of all the filters.

        The spectra are conjugated, so that a product is a correlation, and divided by the number
        of points, since the inverse FFT is unnormalised.
        """
        y, x, bits, points = self
        weight = packing.rounded_weight(p, param).reshape(-1, p.y.taps, p.x.taps)
        spare = ((0, 0), (0, -p.y.taps % y.piece), (0, -p.x.taps % x.piece))
        pieces = np.pad(weight, spare).reshape(-1, y.pieces, y.piece, x.pieces, x.piece)
        pieces = pieces.swapaxes(2, 3).reshape(-1, y.piece, x.piece)
        batch = (1 << 16) // points  # A batch of this size stays in the CPU's cache.
        for start in range(0, len(pieces), batch):
            part = pieces[start : start + batch]
            tiles = np.zeros((len(part), 2 * points >> bits, 1 << bits))
            tiles[:, : y.piece, : x.piece] = part
            with np.errstate(all="ignore"):
                leaves = roots.spectra(tiles.reshape(len(part), -1)).conj() / points
                single = leaves.astype(np.complex64)
            yield slice(start, start + batch), single
