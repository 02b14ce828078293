"""This module keeps outliers out of the FFT, and adds their products to the outputs directly.

NaN and Inf would spoil a whole tile, and so would the rounding errors of a huge number, such as a
marker for missing data. An outlier is any number whose square is not finite: above about 2e19.
"""

import math
from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import inline, outline
from opkernels._backends.cpu.simd import ZERO, fma, lane_sum, load, splat
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.sources import plane_finder

WIDE = 2 * LINE


@inline
def clear_outliers(plane: Floats, count: int) -> bool:
    """Replace a tile's outliers with zeros, and return whether it may have had any."""
    squares = splat(ZERO, WIDE)
    for i in range(0, count, WIDE):
        values = load(plane + i, WIDE)
        squares = fma(values, values, squares)
    found = not lane_sum(squares) < np.inf
    if found:
        _clear(plane, count)
    return found


@outline
def _clear(plane: Floats, count: int) -> None:
    for i in range(count):
        if _is_outlier(plane[i]):
            plane[i] = ZERO


@inline
def _is_outlier(value: float) -> bool:
    return not value * value < np.inf


def adder(channels_last: bool) -> Callable[..., None]:
    """Return the routine that adds the outliers' products to one channel of a planar view.

    The routine's `weights` are `Repair.weights`.
    """
    find_plane = plane_finder(channels_last)

    @inline
    def spread(
        value: float, weights: Floats, pitch: int, layer: Layer, box: Box, view: View,
        y: int, x: int, height: int, width: int,
    ) -> None:  # fmt: skip
        """Scatter the box's input at (y, x) to the outputs of the first `height` × `width` taps."""
        for r in range(max(y - box.rows + 1, 0), min(height, y + 1)):
            for s in range(max(x - box.columns + 1, 0), min(width, x + 1)):
                total = view.data + ((y - r) * view.row_pitch + x - s)
                total[0] = total[0] + value * weights[(r * layer.taps_x + s) * pitch]

    def add(io: Buffers, layer: Layer, weights: Floats, box: Box, view: View) -> None:
        taps, column = layer.taps_y * layer.taps_x, layer.src_pixel_stride if channels_last else 1
        tap_pitch, depth_pitch = (layer.group_in, 1) if channels_last else (1, taps)
        top, left, row = box.top - layer.pad_top, box.left - layer.pad_left, layer.width * column
        first = box.channel // layer.group_out * layer.group_in
        for c in range(layer.group_in):
            plane = find_plane(layer, box.image, first + c)[0]
            own = weights + (box.channel * layer.group_in * taps + c * depth_pitch)
            for i in range(box.rows + layer.taps_y - 1 if plane >= 0 else 0):
                y = bordered(top + i, layer.height, layer.border)
                for j in range(box.columns + layer.taps_x - 1 if y >= 0 else 0):
                    x = bordered(left + j, layer.width, layer.border)
                    at = io.src + (plane + y * row + x * column)
                    if x >= 0 and _is_outlier(at[0]):
                        # A NaN skips the outputs that a NaN above it or to its left has reached.
                        nan = math.isnan(at[0]) and y == top + i and x == left + j
                        height = 1 if nan and y and math.isnan(at[-row]) else layer.taps_y
                        width = 1 if nan and x and math.isnan(at[-column]) else layer.taps_x
                        spread(at[0], own, tap_pitch, layer, box, view, i, j, height, width)

    return add
