"""The real FFT that tiles go through, and its twiddle factors.

A tile of 2n real numbers, row after row, is a polynomial. Multiplying two of them modulo t²ⁿ + 1
convolves the tiles, and what wraps round lands only on outputs that are dropped. That ring is the
same as complex polynomials modulo tⁿ - i: the tile's first half is the real part, and its second
half the imaginary. So a complex FFT of n points does, with no untangling and no redundant half.

The FFT is a binary tree. A node holds a remainder modulo tᵐ - w², and splits it into the remainders
modulo tᵐᐟ² - w and tᵐᐟ² + w by butterflies that all share the one factor w. The leaves are the
spectrum, in an order that does not matter.
"""

import numpy as np


def factors(points: int) -> np.ndarray:
    """The complex w of each node. The root is node 1, and node k has children 2k and 2k + 1."""
    levels = [np.zeros(1), np.array([1 / 4])]  # angles, in half turns
    while 2 * len(levels[-1]) < points:
        levels.append(np.add.outer(levels[-1] / 2, [0, 1 / 2]).ravel())
    return np.exp(1j * np.pi * np.concatenate(levels))


def spectra(tiles: np.ndarray) -> np.ndarray:
    """The leaves for each row of 2n numbers, in float64. This is for packing weights."""
    count, points = len(tiles), tiles.shape[1] // 2
    remainders, w = (tiles[:, :points] + 1j * tiles[:, points:])[:, None], factors(points)
    while (nodes := remainders.shape[1]) < points:
        low, high = np.split(remainders, 2, axis=2)
        turned = high * w[nodes : 2 * nodes, None]
        remainders = np.stack([low + turned, low - turned], 2).reshape(count, 2 * nodes, -1)
    return remainders[..., 0]
