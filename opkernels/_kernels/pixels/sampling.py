"""These formulas find a component where it has no sample: they resample chroma, and demosaic.

`load(component, row, column)` gives a sample on the component's own grid, and repeats the edge.
Positions count luma pixels. They are Python integers within a cell, and traced values otherwise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opkernels._core.expressions import Number
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.formats import Component

Load = Callable[[Component, Number, Number], Number]
Taps = dict[int, list[Number]]  # the positions that have each weight

# These map each weight to its offsets from the first pixel of a pair. They are short forms of the
# filters that minimise the squared error after linear interpolation.
_CENTRED, _COSITED = {4: (0, 1), -1: (-2, 3)}, {4: (0,), 2: (-1, 1), -1: (-2, 2)}


class Sum(NamedTuple):
    """A sum of samples stands for their weighted mean, which is `total / gain`."""

    total: Number
    gain: int = 1


def resampled(
    c: Conversion, load: Load, part: Component, on: Component, y: Number, x: Number
) -> Sum:
    """Return the source's component `part` where the result's component `on` has a sample."""
    down = _taps(c, y, part.y_shift, on.y_shift, cosited=c.siting == "top_left")
    across = _taps(c, x, part.x_shift, on.x_shift, cosited=c.siting != "center")
    total = _filtered(across, lambda column: _filtered(down, lambda row: load(part, row, column)))
    return Sum(total, _gain(down) * _gain(across))


def _taps(c: Conversion, at: Number, src_shift: int, dst_shift: int, cosited: bool) -> Taps:
    own = at >> src_shift
    if src_shift == dst_shift:
        return {1: [own]}
    if c.chroma == "nearest":  # OpenCV averages each pair for 4:2:2, but picks a corner for 4:2:0.
        return {1: [own, own + 1] if dst_shift and not c.dst.y_shift else [own]}
    if dst_shift:
        offsets = _COSITED if cosited else _CENTRED
        return {weight: [own + i for i in each] for weight, each in offsets.items()}
    return {1: [own, (at + 1) >> 1]} if cosited else {3: [own], 1: [own + (at & 1) * 2 - 1]}


def _gain(taps: Taps) -> int:
    return sum(weight * len(positions) for weight, positions in taps.items())


def _filtered(taps: Taps, sample: Callable[[Number], Number]) -> Number:
    total: Number = None
    for weight, (first, *others) in taps.items():
        part = sum(map(sample, others), sample(first))
        part = part * abs(weight) if abs(weight) > 1 else part
        total = part if total is None else total + part if weight > 0 else total - part
    return total


class Neighbours(NamedTuple):
    """These are the samples of a mosaic around one pixel, and that pixel's place in the pattern."""

    own: Number
    left: Number
    right: Number
    above: Number
    below: Number
    corners: Number  # the sum of the four
    in_red_row: Number
    in_red_column: Number

    @classmethod
    def of(cls, c: Conversion, load: Load, y: Number, x: Number) -> "Neighbours":
        def at(down: int, across: int) -> Number:
            return load(c.src.components[0], y + down, x + across)

        red_row, red_column = divmod(c.src.mosaic.index("R"), 2)
        corners = (at(-1, -1) + at(1, -1)) + (at(-1, 1) + at(1, 1))
        sides = at(0, -1), at(0, 1), at(-1, 0), at(1, 0)
        return cls(at(0, 0), *sides, corners, (y & 1) == red_row, (x & 1) == red_column)

    def by_site(self, red: Number, beside_red: Number, beside_blue: Number, blue: Number) -> Number:
        """Choose by the pixel's colour. A green pixel has either red or blue on its left."""
        upper = _chosen(self.in_red_column, red, beside_red)
        return _chosen(self.in_red_row, upper, _chosen(self.in_red_column, beside_blue, blue))


def _chosen(test: Number, a: Number, b: Number) -> Number:
    return (a if test else b) if isinstance(test, bool) else np.where(test, a, b)


def demosaiced(n: Neighbours, edge_aware: bool) -> dict[str, Number]:
    """Return R, G and B as OpenCV interpolates them."""
    row, column = n.left + n.right, n.above + n.below
    across, down, diagonal = (row + 1) >> 1, (column + 1) >> 1, (n.corners + 2) >> 2
    green = (row + column + 2) >> 2
    if edge_aware:
        green = np.where(abs(n.left - n.right) > abs(n.above - n.below), down, across)
    return {
        "R": n.by_site(n.own, across, down, diagonal),
        "G": n.by_site(green, n.own, n.own, green),
        "B": n.by_site(diagonal, down, across, n.own),
    }
