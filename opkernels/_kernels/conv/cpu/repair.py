"""This routine recomputes, by direct summation, the Winograd and FFT outputs that are not finite.

A transform spreads one NaN or Inf input over its whole tile, and may overflow where the direct sum
would not. A transform never hides such an input, so the finite outputs are right.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import ZERO, fma, lane_sum, load, load_part, splat
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Box, Buffers, Layer, Repair, View
from opkernels._kernels.conv.cpu.elements import widener
from opkernels._kernels.conv.cpu.sources import plane_finder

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
    """Return the repair routine. It supports no stride."""
    storage, widen, find_plane = dtype.storage, widener(isa, dtype), plane_finder(channels_last)

    @inline
    def dot(layer: Layer, src: Any, weights: Floats, count: int) -> float:
        total = splat(ZERO, LANES)
        for i in range(0, count, LANES):
            x = widen(load_part(src + i, LANES, count - i), layer)
            total = fma(x, load_part(weights + i, LANES, count - i), total)
        return lane_sum(total)

    @inline
    def add_planes(
        layer: Layer, planes: Any, weights: Floats, channels: int, top: int, left: int
    ) -> float:
        total, taps = 0.0, layer.taps_y * layer.taps_x
        for r in range(layer.taps_y):
            y, s = bordered(top + r * layer.dilation_y, layer.height, layer.border), 0
            while y >= 0 and s < layer.taps_x:
                x = bordered(left + s * layer.dilation_x, layer.width, layer.border)
                pixel, tap, run = y * layer.width + x, r * layer.taps_x + s, 1
                if x >= 0 and channels_last:
                    src = planes + pixel * layer.src_pixel_stride
                    total += dot(layer, src, weights + tap * layer.group_in, channels)
                elif x >= 0:
                    is_run = layer.dilation_x == 1 and x == left + s
                    run = min(layer.taps_x - s, layer.width - x) if is_run else 1
                    for c in range(channels):
                        src = planes + (c * layer.z.src_plane + pixel)
                        total += dot(layer, src, weights + (c * taps + tap), run)
                s += run
            if total != total:  # No further product can change a NaN.
                break
        return total

    @inline
    def window(io: Buffers, layer: Layer, box: Box, weights: Floats, top: int, left: int) -> float:
        total, c, first = 0.0, 0, box.channel // layer.group_out * layer.group_in
        while c < layer.group_in and total == total:
            plane, count = find_plane(layer, box.image, first + c)
            count = min(count, layer.group_in - c)
            own = weights + (c if channels_last else c * layer.taps_y * layer.taps_x)
            if plane >= 0:
                total += add_planes(
                    layer, pointer_to(storage, io.src) + plane, own, count, top, left
                )
            c += count
        return total

    def repair(io: Buffers, layer: Layer, args: Repair, box: Box, view: View) -> None:
        depth = layer.group_in * layer.taps_y * layer.taps_x
        column_pitch, channel_pitch = (1, view.pitch) if args.planar else (view.pitch, 1)
        for c in range(box.channels):
            for y in range(box.rows):
                for x in range(box.columns):
                    at = c * channel_pitch + y * view.row_pitch + x * column_pitch
                    if args.recompute_all or view.data[at] * ZERO != ZERO:
                        top = box.top + y * layer.box_step_y - layer.pad_top
                        left = box.left + x * layer.box_step_x - layer.pad_left
                        weights = args.weights + (box.channel + c) * depth
                        view.data[at] = window(io, layer, box, weights, top, left)

    return repair
