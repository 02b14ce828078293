"""This routine recomputes, by direct summation, the Winograd and FFT outputs that are not finite.

A transform spreads one NaN or Inf input over its whole tile, and may overflow where the direct sum
would not. A transform never hides such an input, so the finite outputs are right.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import ZERO, fma, lane_sum, load, load_part, splat
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, Layer, Repair, View
from opkernels._kernels.conv.cpu.elements import widener

LANES = 8


@inline
def all_finite(values: Floats, count: int) -> bool:
    """Return whether `count` floats, a whole number of cache lines, are all finite.

    The test adds them up, so an overflow gives a false alarm, which is harmless.
    """
    even = odd = splat(ZERO, LINE)
    for i in range(0, count, 2 * LINE):
        even = even + load(values + i, LINE)
        odd = odd + load(values + min(i + LINE, count - LINE), LINE)
    return lane_sum(even + odd) * ZERO == ZERO


def repairer(isa: str, dtype: DType, channels_last: bool) -> Callable[..., None]:
    """Return the repair routine. It supports neither stride nor dilation."""
    storage, widen = dtype.storage, widener(isa, dtype)

    @inline
    def dot(layer: Layer, src: Any, weights: Floats, count: int) -> float:
        total = splat(ZERO, LANES)
        for i in range(0, count, LANES):
            x = widen(load_part(src + i, LANES, count - i), layer)
            total = fma(x, load_part(weights + i, LANES, count - i), total)
        return lane_sum(total)

    @inline
    def window(layer: Layer, image: Any, weights: Floats, top: int, left: int) -> float:
        begin, end = max(-left, 0), min(layer.taps_x, layer.width - left)
        total, depth = 0.0, layer.group_in
        for r in range(max(-top, 0), min(layer.taps_y, layer.height - top)):
            pixel, tap = (top + r) * layer.width + left + begin, r * layer.taps_x + begin
            if channels_last:
                for s in range(end - begin):
                    src = image + (pixel + s) * layer.src_pixel_stride
                    total += dot(layer, src, weights + (tap + s) * depth, depth)
            else:
                for c in range(depth):
                    src = image + (c * layer.height * layer.width + pixel)
                    plane = c * layer.taps_y * layer.taps_x
                    total += dot(layer, src, weights + (plane + tap), end - begin)
            if total != total:  # No further product can change a NaN.
                break
        return total

    def repair(io: Buffers, layer: Layer, args: Repair, box: Box, view: View) -> None:
        area, depth = layer.height * layer.width, layer.group_in * layer.taps_y * layer.taps_x
        column_pitch, channel_pitch = (1, view.pitch) if args.planar else (view.pitch, 1)
        first = box.channel // layer.group_out * layer.group_in * (1 if channels_last else area)
        image = pointer_to(storage, io.src) + (box.image * area * layer.src_pixel_stride + first)
        for c in range(box.channels):
            for y in range(box.rows):
                for x in range(box.columns):
                    at = c * channel_pitch + y * view.row_pitch + x * column_pitch
                    if args.recompute_all or view.data[at] * ZERO != ZERO:
                        top, left = box.top + y - layer.pad_top, box.left + x - layer.pad_left
                        weights = args.weights + (box.channel + c) * depth
                        view.data[at] = window(layer, image, weights, top, left)

    return repair
