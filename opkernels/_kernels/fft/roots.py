"""This module defines the real FFT that transforms a tile, and computes its twiddle factors.

A tile's 2n real numbers, in row-major order, are the coefficients of a polynomial. Multiplying two
such polynomials modulo t²ⁿ + 1 is a negacyclic convolution of the tiles, and its wrap-around only
affects outputs that overlap-save discards. That ring is isomorphic to the complex polynomials
modulo tⁿ - i: the tile's first half is the real part, and its second half is the imaginary part. So
a complex FFT of n points is enough, with no real-to-complex post-processing and no redundant half.

The FFT is a binary tree. A node holds a remainder modulo tᵐ - w², and splits it into the remainders
modulo tᵐᐟ² - w and tᵐᐟ² + w by butterflies that all share the twiddle factor w. The leaves are
the spectrum. Their order does not matter, since spectra are only multiplied pointwise.
"""

from typing import Any

import numpy as np

from opkernels._backends.host import aligned_empty


def factors(points: int) -> np.ndarray:
    """Return each node's twiddle factor. The root is node 1, and k has children 2k and 2k + 1."""
    levels = [np.zeros(1), np.array([1 / 4])]  # angles, in units of π
    while 2 * len(levels[-1]) < points:
        levels.append(np.add.outer(levels[-1] / 2, [0, 1 / 2]).ravel())
    return np.exp(1j * np.pi * np.concatenate(levels))


def for_vectors(points: int, lanes: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors of the nodes that are longer than one vector, and then of the others.

    The levels within a vector run transposed, with one vector in each lane. So their factors have
    the shape (squares, nodes of a vector, real and imaginary, lanes).
    """
    bins, twiddles = points // lanes, factors(points).astype(np.result_type(dtype, 1j))
    # Node `u` of a vector's own tree, at depth `d`, is in the whole tree at `(v << d) + u - 2**d`.
    own = np.arange(lanes).clip(1)
    level = 1 << np.log2(own).astype(int)
    vectors = np.arange(bins, 2 * bins).reshape(-1, 1, lanes)
    last = twiddles[vectors * level[:, None] + (own - level)[:, None]]
    transposed = aligned_empty((bins // lanes, lanes, 2, lanes), dtype)
    transposed[:, :, 0], transposed[:, :, 1] = last.real, last.imag
    return twiddles[:bins].copy(), transposed


def spectra(tiles: np.ndarray) -> np.ndarray:
    """Return the spectrum of each row of 2n numbers, in double precision, for packing weights."""
    count, points = len(tiles), tiles.shape[1] // 2
    remainders, w = (tiles[:, :points] + 1j * tiles[:, points:])[:, None], factors(points)
    while (nodes := remainders.shape[1]) < points:
        low, high = np.split(remainders, 2, axis=2)
        twiddled = high * w[nodes : 2 * nodes, None]
        remainders = np.stack([low + twiddled, low - twiddled], 2).reshape(count, 2 * nodes, -1)
    return remainders[..., 0]
